"""Runs clang-tidy on every C file that the given build folders compile, once for each GPU vendor.

Kernels are written once for all instruction sets. So each is checked with the first that it is built for, and only
two with them all, which between them include every vocabulary and what depends on it.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The path analyser never exhausts a function with nested loops, so its time is its budget. This is clang's shallow one.
BUDGET = ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=75000"]
FOR_EVERY_SET = ("kernels/dot.c", "kernels/quantized/floats.c")


def jobs(folders: list[str]) -> list[list[str]]:
    commands: dict[tuple[str, ...], list[str]] = {}
    for folder in folders:
        for entry in json.loads(Path(folder, "compile_commands.json").read_text()):
            if not entry["file"].endswith(".c"):
                continue  # clang-tidy cannot parse current CUDA headers; nvcc's warnings are errors instead
            words = shlex.split(entry["command"])
            # Without OpenMP, whose header for clang may not be installed, or the flags that only GCC has.
            flags = [word for word in words[1 : words.index("-o")] if not word.startswith(("-fopenmp", "-fsched"))]
            if "aarch64" in words[0]:
                flags.append("--target=aarch64-linux-gnu")
            marks = ("-DFFN_SIMD_HEADER",) if entry["file"].endswith(FOR_EVERY_SET) else ("-DFFN_NVIDIA",)
            key = (entry["file"], *(flag for flag in flags if flag.startswith(marks)))
            # The path analyser takes most of the time, and a kernel's paths are alike for every instruction set.
            seen = any(known[0] == entry["file"] and "SIMD" in known[-1] for known in commands)
            checks = ["--checks=-clang-analyzer-*"] if seen else []
            commands.setdefault(key, ["clang-tidy", "--quiet", *checks, entry["file"], "--", *flags, *BUDGET])
    return list(commands.values())


def passes(command: list[str]) -> bool:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


with ThreadPoolExecutor(os.cpu_count()) as pool:
    results = list(pool.map(passes, jobs(sys.argv[1:])))
print(f"clang-tidy: {sum(results)} of {len(results)} files clean")
sys.exit(not results or not all(results))
