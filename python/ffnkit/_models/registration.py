"""Makes experts_implementation="ffnkit" known to transformers, whichever of the two is imported first."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

EXPERTS_MODULE = "transformers.integrations.moe"
NAME = "ffnkit"


def _register(module: ModuleType) -> None:
    if hasattr(module, "ExpertsInterface"):
        from ffnkit._models.experts import forward

        module.ExpertsInterface.register(NAME, forward)


class _Watcher:
    """Waits for that one module, since importing it here would cost every user seconds."""

    searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != EXPERTS_MODULE or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == EXPERTS_MODULE:
                    _register(module)

            loader.exec_module = execute_and_register
        return spec


def register_with_transformers() -> None:
    if module := sys.modules.get(EXPERTS_MODULE):
        _register(module)
    else:
        sys.meta_path.insert(0, _Watcher())
