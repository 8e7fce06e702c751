"""Runs code when another package's module has been imported, since importing it here would cost every user seconds."""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self.name, self.callback = name, callback
        self.searching = False

    def call_back(self) -> None:
        try:
            self.callback()
        except Exception as error:  # a version that ffnkit does not know must still import
            warnings.warn(f"ffnkit could not register with {self.name}: {error!r}", stacklevel=1)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self.name:
                    self.call_back()

            loader.exec_module = execute_and_call_back
        return spec


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Calls back at once if the module is there already."""
    watcher = _Watcher(name, callback)
    if sys.modules.get(name):
        importlib.import_module(name)  # waits, if another thread is still importing it
        watcher.call_back()
    else:
        sys.meta_path.insert(0, watcher)
