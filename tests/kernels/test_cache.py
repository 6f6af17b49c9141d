"""The cache of compiled kernels, tried on a copy of the package that holds two tiny kernels."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxvessel_kernels

KERNELS = """
from numba import cfunc, njit

from jaxvessel_kernels_copy.inner import (
    middle,
)

@njit(cache=True)
def scaled(x):
    return x * middle.FACTOR

@cfunc("intp(intp)", cache=True)
def handler(x):
    return x + middle.FACTOR
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "site/jaxvessel_kernels_copy"
    (folder / "inner").mkdir(parents=True)
    for name in "__init__.py", "disk_cache.py":
        shutil.copy(Path(jaxvessel_kernels.__file__).with_name(name), folder)
    (folder / "kernels.py").write_text(KERNELS)
    (folder / "inner/__init__.py").write_text("")
    (folder / "inner/middle.py").write_text("from ..constants import FACTOR")
    (folder / "constants.py").write_text("FACTOR = 3")
    (folder / "unrelated.py").write_text("")
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    for user in "dispatcher", "ccallback":  # The copy will put its own cache here.
        module = importlib.import_module(f"numba.core.{user}")
        monkeypatch.setattr(module, "FunctionCache", module.FunctionCache)
    return folder


def run_kernels():
    """Import the copy afresh. Return its two results, and how many kernels were loaded."""
    for name in [name for name in sys.modules if name.startswith("jaxvessel_kernels_copy")]:
        del sys.modules[name]
    kernels = importlib.import_module("jaxvessel_kernels_copy.kernels")
    results = kernels.scaled(10), kernels.handler.ctypes(10)
    return *results, kernels.scaled.stats.cache_hits.total() + kernels.handler.cache_hits


def test_only_an_edit_to_an_imported_module_compiles_again(package):
    assert run_kernels() == (30, 13, 0)
    (package / "unrelated.py").write_text("X = 1")
    assert run_kernels() == (30, 13, 2)
    (package / "constants.py").write_text("FACTOR = 4")
    assert run_kernels() == (40, 14, 0)
    assert len(list(package.rglob("*.kernel"))) == 2


def test_a_damaged_cache_heals(package):
    run_kernels()
    files = list(package.rglob("*.kernel"))
    good = files[0].read_bytes()
    zeroed = good[:500] + bytes(500) + good[1000:]
    for contents in (b"", good[:-1]), (zeroed, good):  # The last is another kernel's code.
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content)
        assert run_kernels() == (30, 13, 0)
        assert run_kernels() == (30, 13, 2)


def test_an_unwritable_folder_gives_way_to_the_next(package, tmp_path, caplog):
    (package / "__pycache__").write_text("not a folder")
    assert [run_kernels(), run_kernels()] == [(30, 13, 0), (30, 13, 2)]
    shutil.rmtree(tmp_path / "home")
    (tmp_path / "home").write_text("not a folder")
    assert run_kernels() == (30, 13, 0)
    assert caplog.text.count("cannot be saved") == 1


@pytest.mark.parametrize(
    ("mount", "loaded"),
    [('mount --bind -o ro "$1" "$1"', 1), ('mount -t tmpfs -o size=4k none "$1"', 0)],
    ids=["read-only", "full"],
)
def test_a_read_only_or_full_disk(package, tmp_path, monkeypatch, needs_root, mount, loaded):
    needs_root("mount")  # Permissions do not bind root, so the folder is mounted instead.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache := tmp_path / "cache"))
    run_kernels()
    program = (
        "import sys, jaxvessel_kernels_copy; assert 'numba' not in sys.modules\n"
        "from jaxvessel_kernels_copy.kernels import handler, scaled\n"
        "print(scaled(0.5), handler.cache_hits)"
    )
    shell = ["unshare", "-m", "sh", "-ec", f'{mount}; shift; exec "$@"', "sh", cache]
    printed = subprocess.check_output(
        [*shell, sys.executable, "-c", program], env=os.environ, cwd=package.parent, text=True
    )
    assert printed == f"1.5 {loaded}\n"
