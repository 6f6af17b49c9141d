"""Compiled array functions for jaxvessel. They know nothing of users' files or of models.

Every Numba function here that asks for `cache=True` gets the cache in `disk_cache.py`.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _ImportCacheAfterNumba:
    """An import hook, so that a process that needs no Numba is spared 0.3 s of importing it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "numba" else None
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                import_module(f"{__name__}.disk_cache")

            spec.loader.exec_module = exec_module
        return spec


if "numba" in sys.modules:
    import_module(f"{__name__}.disk_cache")
else:
    sys.meta_path.insert(0, _ImportCacheAfterNumba())
