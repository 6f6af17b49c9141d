"""Keeps this package's compiled Numba functions on disk. Other packages keep Numba's own cache.

Numba's cache raises on a full disk or a damaged index, runs damaged machine code, and notices
edits only to the file that defines a function. Here each compiled function is one file with a
checksum, named after all the source that it depends on. Whatever cannot be loaded is compiled.
"""

import hashlib
import logging
import os
import pickle
import re
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, ccallback, compiler, dispatcher, serialize
from numba.core.runtime import rtsys

_PACKAGE = Path(__file__).parent
_IMPORT = re.compile(r"^ *(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_BYTES = 32
_log = logging.getLogger(__name__)


class KernelCache(caching.NullCache):
    """The compiled forms of one function, behind the interface that Numba calls."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._module = function.__module__.partition(".")[2]
        self._prefix = f"{self._module}-{_source_digest(Path(function.__code__.co_filename))}-"

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the function as compiled for these argument types, or None."""
        # Numba's own cache refreshes the whole context, which imports what only compiling needs.
        rtsys.initialize(context)
        name = self._file_name(signature, context.codegen())
        for folder in _folders():
            with suppress(OSError):
                content = (folder / name).read_bytes()
                digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
                if digest == hashlib.sha256(name.encode() + payload).digest():
                    return compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store a compiled function in the first folder that takes it."""
        if compiled.lifted or compiled.library.has_dynamic_globals:
            return  # It holds addresses that are good only in this process.
        name = self._file_name(signature, compiled.codegen)
        payload = serialize.dumps(compiled._reduce())
        content = hashlib.sha256(name.encode() + payload).digest() + payload
        for folder in _folders():
            with suppress(OSError):
                _write(folder / name, content)
                for other in folder.glob(f"{self._module}-*.kernel"):
                    if not other.name.startswith(self._prefix):
                        other.unlink()  # Compiled from older source
                return
        _warn_unwritable()

    def _file_name(self, signature: Any, codegen: Any) -> str:
        code, closure = self._function.__code__, self._function.__closure__ or ()
        key = (
            (sys.version, numba.__version__, llvmlite.__version__, os.getenv("NUMBA_BOUNDSCHECK")),
            codegen.magic_tuple(),  # The processor and its features
            (self._function.__qualname__, code.co_firstlineno, code.co_code, str(signature)),
            serialize.dumps([cell.cell_contents for cell in closure]),
        )
        return f"{self._prefix}{_short_digest(repr(key).encode())}.kernel"


def is_cached(module: str) -> bool:
    """Say whether anything of a top-level module of this package, as it is now, has been saved."""
    pattern = f"{module}-{_source_digest(_PACKAGE / f'{module}.py')}-*.kernel"
    for folder in _folders():
        with suppress(OSError):
            if any(folder.glob(pattern)):
                return True
    return False


def _folders() -> list[Path]:
    """Return where compiled functions are looked for. All are read, writable or not."""
    installation = f"jaxvessel_kernels_{_short_digest(os.fsencode(_PACKAGE))}"
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, installation)]
    folders = [_PACKAGE / "__pycache__"]
    with suppress(RuntimeError):  # A container's user may have no home.
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folders.append(Path(home, "numba", installation))
    return folders


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@cache
def _warn_unwritable() -> None:
    _log.warning(
        "Compiled kernels cannot be saved, so every run will compile them. "
        "Set NUMBA_CACHE_DIR to a writable folder with free space."
    )


@cache
def _source_digest(path: Path) -> str:
    """Hash a source file and all that it imports from this package, directly or not."""
    files = [path]
    for file in files:
        files += [imported for imported in _source(file)[1] if imported not in files]
    return _short_digest(b"\0".join(_source(file)[0] for file in files))


@cache
def _source(path: Path) -> tuple[bytes, list[Path]]:
    """Return a source file's content, and the files of this package that it imports."""
    content = path.read_bytes()
    found = set()
    for origin, names in _IMPORT.findall(content.decode()):
        dots = len(origin) - len(origin.lstrip("."))
        root = path.parents[dots - 1] if dots else _PACKAGE.parent
        for name in ("", *re.findall(r"[\w.]+", names)):  # A name may be a module too.
            module = root.joinpath(*origin.split("."), *name.split("."))
            if module.is_relative_to(_PACKAGE) and module != _PACKAGE:
                found |= {module.with_suffix(".py"), module / "__init__.py"}
    return content, sorted(file for file in found if file.is_file())


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _cache_for(function: Any) -> Any:
    ours = (function.__module__ or "").startswith(f"{__package__}.")
    return KernelCache(function) if ours else caching.FunctionCache(function)


# `njit` and `cfunc` look this name up when they are given `cache=True`.
for _user in dispatcher, ccallback:
    vars(_user)["FunctionCache"] = _cache_for
