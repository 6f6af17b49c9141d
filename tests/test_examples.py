"""The examples in docstrings. They run in a folder that has:

photos/     left.jpg and right.jpg, of 600 x 600 pixels, with `segment`'s output in results/
scans/      eye.png, a phantom B-scan of 3.87 x 11.5 microns a pixel, with its mask in tracings/
volumes/    cells.h5, with four neurons in sixteen fragments
"""

import doctest
import importlib
import inspect
import pkgutil
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import jaxvessel
from jaxvessel.choroid import Boundaries, make_phantom
from jaxvessel.fundus.demo import sample_photograph

ROOT = Path(__file__).parents[1]
MODULES = [
    ".".join(path.relative_to(home).with_suffix("").parts).removesuffix(".__init__")
    for home, package in [(ROOT, "jaxvessel"), (ROOT / "kernels", "jaxvessel_kernels")]
    for path in sorted((home / package).rglob("*.py"))
    if ">>> " in path.read_text()
]

PACKAGES = ["", ".archive", ".choroid", ".em", ".engine", ".fundus.measure", ".io", ".metrics"]
PACKAGES += [".training"]
ALSO_IN_THE_MANUAL = [
    *("fundus.frame:read_frame", "fundus.som:som_model", "models:Model", "models:save_model"),
    *("io.large:open_array", "io.large:write_tiff", "io.tables:read_table"),
    *("report:Layer", "report:Preview"),
]


def test_every_public_function_and_class_has_an_example():
    packages = [importlib.import_module(f"jaxvessel{name}") for name in PACKAGES]
    public = [getattr(package, name) for package in packages for name in package.__all__]
    public += [pkgutil.resolve_name(f"jaxvessel.{name}") for name in ALSO_IN_THE_MANUAL]
    defined = (each for each in public if inspect.isfunction(each) or inspect.isclass(each))
    assert not {each.__qualname__ for each in defined if ">>> " not in (each.__doc__ or "")}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name in ("photos", "scans", "tracings", "volumes"):
        (folder / name).mkdir()
    with Image.open(sample_photograph()) as photograph:
        left = photograph.resize((600, 600))
    left.save(folder / "photos/left.jpg", quality=95)
    left.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(folder / "photos/right.jpg", quality=95)
    jaxvessel.segment_archive([folder / "photos"], folder / "results")

    phantom = make_phantom()
    Image.fromarray(phantom.pixels[0]).save(folder / "scans/eye.png")
    tracing = Boundaries(phantom.inner, phantom.outer).mask(0, phantom.pixels.shape[1])
    Image.fromarray(tracing).save(folder / "tracings/eye.png")

    _, y, x = np.indices((4, 32, 32))
    with h5py.File(folder / "volumes/cells.h5", "w") as file:
        file["neurons"] = 1 + y // 16 * 2 + x // 16
        file["fragments"] = 1 + y // 8 * 4 + x // 8
        file["boundary"] = 0.1 + 0.8 * (np.isin(y, (15, 16)) | np.isin(x, (15, 16)))
    return folder


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_give_what_they_show(module, home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "here"))
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, tried = doctest.testmod(importlib.import_module(module), optionflags=flags)
    assert tried and not failed
