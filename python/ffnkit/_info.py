"""What ffnkit finds on this machine."""

import sys
from dataclasses import dataclass, field

from ffnkit import _native

_CPU, _GPU = 0, 1


@dataclass(frozen=True)
class Device:
    name: str
    tier: str  # the family of kernels that it runs, such as "avx2" or "sm90"
    cores: int  # multiprocessors, or the threads of a call on NumPy arrays; torch tensors use torch's threads


@dataclass(frozen=True)
class Info:
    version: str
    cpu: Device
    gpus: tuple[Device, ...]
    why_no_gpu: str | None
    build: str = field(default_factory=lambda: _native.build)  # which GPUs it has kernels for, or why it has none

    def __str__(self) -> str:
        lines = [
            f"ffnkit {self.version}, built {self.build}",
            f"cpu: {self.cpu.name}, {self.cpu.cores} threads, {self.cpu.tier} kernels",
        ]
        lines += [
            f"cuda:{i}: {gpu.name}, {gpu.cores} multiprocessors, {gpu.tier} kernels" for i, gpu in enumerate(self.gpus)
        ]
        return "\n".join([*lines, self.why_no_gpu] if self.why_no_gpu else lines)


def gpu_problem(index: int) -> str | None:
    """Why ffnkit cannot use that GPU. It starts the driver."""
    try:
        _native.describe_device(_GPU, index)
    except RuntimeError as absence:
        return str(absence)
    return None


def list_gpus() -> tuple[list[tuple[str, str, int]], str]:
    """Each GPU, and why there is no further one. It starts the driver."""
    gpus: list[tuple[str, str, int]] = []
    while (problem := gpu_problem(len(gpus))) is None:
        gpus.append(_native.describe_device(_GPU, len(gpus)))
    return gpus, problem


def _would_start_a_driver() -> bool:
    import ctypes

    if "HIP" in _native.build.split():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    has_started = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
    return _native.build.startswith("with CUDA") and not has_started


def _list_gpus_in_another_process() -> tuple[list[tuple[str, str, int]], str]:
    import json
    import subprocess

    program = """
import json, sys
sys.path[:] = sys.argv[1:]
from ffnkit._info import list_gpus
print(json.dumps(list_gpus()))
"""
    try:
        answer = subprocess.check_output([sys.executable, "-c", program, *map(str, sys.path)], stdin=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(f"could not start {sys.executable} to look for GPUs") from error
    gpus, problem = json.loads(answer.splitlines()[-1])
    return gpus, problem


def info() -> Info:
    """The version, the devices present and the kernels that each will run. Print it for a summary."""
    # A process that is forked after the driver has started cannot use a GPU.
    gpus, problem = _list_gpus_in_another_process() if _would_start_a_driver() else list_gpus()
    cpu = Device(*_native.describe_device(_CPU, 0))
    return Info(_native.version, cpu, tuple(Device(*gpu) for gpu in gpus), None if gpus else problem)
