"""Compiled array functions for jaxvessel. They do no I/O and know nothing of files or models."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def _can_write(path: Path) -> bool:
    nearest = next(p for p in (path, *path.parents) if os.access(p, os.F_OK))
    return os.access(nearest, os.W_OK)


def _give_numba_a_cache() -> None:
    """Numba will not define a cached function with nowhere to write, as in a sealed container."""
    beside = Path(__file__).parent / "__pycache__"
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    if not (os.environ.get("NUMBA_CACHE_DIR") or _can_write(beside) or _can_write(home / "numba")):
        os.environ["NUMBA_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="jaxvessel-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


_give_numba_a_cache()
