"""What only a process's first calls show: racing set-up, forks, imports and the default number of threads."""

import os

import ffnkit
import pytest
from conftest import needs_gpu
from helpers import run_program

# `make` turns a NumPy array into an operand.
EVERY_OPERATION = """
import ffnkit, numpy as np
random = np.random.default_rng(0)
x, w = (make(random.standard_normal(shape, "f4")) for shape in [(128, 256), (2, 256, 256)])
ids, offsets = make(random.integers(0, 2, (128, 2))), make(np.array([0, 50, 128]))
calls = [
    lambda: ffnkit.linear(x, w[0]),
    lambda: ffnkit.gated_linear(x, w[0], w[1]),
    lambda: ffnkit.mlp(x, w[0], w[1], w[0]),
    lambda: ffnkit.gemm(x, w[0]),
    lambda: ffnkit.act_and_mul(x),
    lambda: ffnkit.grouped_linear(x, w, offsets),
    lambda: ffnkit.route(x, 4)[0],
    lambda: ffnkit.moe(x, w, w, w, ids, x[:, :2]),
    lambda: ffnkit.hadamard(x[:, :192]),
]
"""


def run_with_every_operation(set_up, program, **environment):
    return run_program(set_up + EVERY_OPERATION + program, **environment)


def test_many_callers_race_on_the_first_call(device):
    set_up = f"import torch; make = lambda array: torch.from_numpy(array).to('{device}')"
    program = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-6)
calls *= 2
start = threading.Barrier(len(calls))
with ThreadPoolExecutor(len(calls)) as pool:
    raced = list(pool.map(lambda call: (start.wait(), call())[1], calls))
print(*(torch.equal(result, call()) for result, call in zip(raced, calls)))
"""
    assert run_with_every_operation(set_up, program) == ["True"] * 18


@pytest.mark.parametrize(
    ("adapter", "make"), [("_NumPyAdapter", "numpy.asarray"), ("_TorchAdapter", "torch.from_numpy")]
)
def test_an_adapter_made_in_a_lost_race_is_never_used(adapter, make):
    # The extension borrows its adapter, so it would read freed memory. Each caller is held until all have made one.
    program = f"""
import threading
from concurrent.futures import ThreadPoolExecutor
from ffnkit._frameworks import {adapter} as Adapter
calls.append(lambda: ffnkit.route(make(np.ones((4200000, 2), "f4")), 1))  # small outputs may need no adapter
all_made, users = threading.Barrier(len(calls), timeout=60), set()
initialise, empty = Adapter.__init__, Adapter.empty
Adapter.__init__ = lambda self: (initialise(self), all_made.wait())[0]
Adapter.empty = lambda self, *arguments: (users.add(self), empty(self, *arguments))[1]
with ThreadPoolExecutor(len(calls)) as pool:
    list(pool.map(lambda call: call(), calls))
print(len(users))
"""
    assert run_with_every_operation(f"import {make.split('.')[0]}; make = {make}", program) == ["1"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("cores", "omp_num_threads"), [(1, 8), (2, 1)], ids=["affinity", "OMP_NUM_THREADS"])
def test_no_operation_starts_more_threads_than_are_allowed(cores, omp_num_threads):
    set_up = (
        f"import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}]); make = lambda array: array"
    )
    program = """
before = len(os.listdir("/proc/self/task"))
for call in calls:
    call()
print(len(os.listdir("/proc/self/task")) - before, ffnkit.info().cpu.cores)
"""
    assert run_with_every_operation(set_up, program, OMP_NUM_THREADS=str(omp_num_threads)) == ["0", "1"]


def test_first_import_in_a_forked_child_whose_parent_ran_torchs_threads():
    program = """
import os, signal, torch
torch.set_num_threads(2)
ones = torch.ones(1 << 22).abs()[: 1 << 14].view(128, 128)
if os.fork() == 0:
    signal.alarm(60)
    import ffnkit
    results = ffnkit.linear(ones, ones).numpy(), ffnkit.linear(ones.numpy(), ones.numpy())
    os._exit(any((result != 128).any() for result in results))
print(os.wait()[1])
"""
    assert run_program(program) == ["0"]


@pytest.mark.parametrize(
    ("make", "megabytes"),
    [("lambda array: array", 6), ("__import__('torch').from_numpy", 6), ("__import__('torch').from_numpy", 40)],
    ids=["numpy", "torch", "OMP_STACKSIZE"],
)
def test_a_thread_that_cannot_start_does_not_end_the_process(make, megabytes):
    program = f"""
import ffnkit, numpy, resource
ones = ({make})(numpy.ones((64, 512), "f4"))
ffnkit.linear(ones[:1], ones[:1])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + ({megabytes} << 20),) * 2)  # room for the call, but not for a stack
print(set(numpy.asarray(ffnkit.linear(ones, ones)).flat) == {{512}})
"""
    assert run_program(program, OMP_NUM_THREADS="2", OMP_STACKSIZE=f"{2 * megabytes}M") == ["True"]


def test_importing_ffnkit_loads_no_openmp_runtime_and_no_framework():
    program = """
import ffnkit, sys
print({"torch", "transformers", "numpy"} & set(sys.modules), "libgomp" in open("/proc/self/maps").read())
"""
    assert run_program(program) == ["set()", "False"]


def test_every_operation_runs_on_a_small_stack():
    program = """
import threading
threading.stack_size(64 << 10)
results = []
thread = threading.Thread(target=lambda: results.extend(call() for call in calls))
thread.start()
thread.join()
print(*(np.array_equal(result, call()) for result, call in zip(results, calls)))
"""
    assert run_with_every_operation("make = lambda array: array", program) == ["True"] * 9


@needs_gpu
def test_a_child_forked_after_info_can_use_the_gpu():
    program = """
import ffnkit, os, torch
print(ffnkit.info().gpus[0].tier, flush=True)
if os.fork() == 0:
    ones = torch.ones(2, 8, device="cuda")
    os._exit(ffnkit.linear(ones, ones).sum().item() != 32)
print(os.wait()[1])
"""
    assert run_program(program) == [ffnkit.info().gpus[0].tier, "0"]
