"""Fails if Python modules, C files or the folders of C files import one another in a cycle."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Edges = Iterator[tuple[Path, Path]]


def python_imports() -> Edges:
    """Those inside functions count too."""
    for source in Path("python/ffnkit").rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module:
                base = Path("python", *node.module.split("."))
                for name in node.names:
                    ways = (base / f"{name.name}.pyi", base / f"{name.name}.py", base / name.name / "__init__.py")
                    ways += (base.with_suffix(".py"), base / "__init__.py")
                    yield from [(source, path) for path in ways if path.exists()][:1]


def c_includes() -> Edges:
    for folder in ("src", "python/native", "reference", "harness", "bench", "tests"):
        for source in Path(folder).rglob("*"):
            if source.suffix in (".c", ".h", ".cu", ".cuh"):
                for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
                    ways = (source.parent / name, Path("src", name), Path(name))
                    yield from [(source, path) for path in ways if path.exists()][:1]


def cycle_in(edges: Edges) -> list[Path]:
    graph = defaultdict(set)
    for user, used in edges:
        if user != used:
            graph[user].add(used)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


units = ((user.with_suffix(""), used.with_suffix("")) for user, used in c_includes())  # a .c file with its header
folders = ((user.parent, used.parent) for user, used in c_includes())
cycles = [cycle for cycle in map(cycle_in, (python_imports(), units, folders)) if cycle]
for cycle in cycles:
    print("a cycle of imports:", " <- ".join(map(str, cycle)))
sys.exit(bool(cycles))
