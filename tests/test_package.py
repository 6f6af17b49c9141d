import ast
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from jaxvessel import io

ROOT = Path(__file__).parents[1]
DOMAINS = {"fundus", "choroid", "em", "generic"}
LAYERS = [
    {"__main__"},
    {"cli"},
    {"trainers"},
    DOMAINS,
    {"archive", "engine", "training", "report", "study"},
    {"models", "metrics", "io"},
    {"errors", "cores", "files", "forks", "parallel", "__init__", "__version__"},
]


def imported_parts(path):
    """The parts of jaxvessel that a file imports, at any depth in it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from ([*name, "__init__"][1] for name in names if name[0] == "jaxvessel")


def test_imports_run_one_way():
    depth = {part: level for level, parts in enumerate(LAYERS) for part in parts}
    for path in (ROOT / "jaxvessel").rglob("*.py"):
        own = Path(path.relative_to(ROOT).parts[1]).stem
        for part in set(imported_parts(path)) - {own}:
            assert depth[part] >= depth[own], f"{path} imports {part}"
            assert not {own, part} <= DOMAINS, f"{path} imports {part}"
    for path in (ROOT / "kernels").rglob("*.py"):
        assert not list(imported_parts(path)), path


def test_a_name_with_an_underscore_is_used_only_by_its_own_module():
    for path in [*(ROOT / "jaxvessel").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]:
        assert not re.match("_[^_]", path.stem), path
        nodes = list(ast.walk(ast.parse(path.read_text())))
        ours = [n for n in nodes if isinstance(n, ast.ImportFrom) and "jaxvessel" in n.module]
        imported = [alias for node in ours for alias in node.names]
        modules = {alias.asname or alias.name for alias in imported if alias.name.islower()}
        names = [alias.name for alias in imported] + [
            node.attr
            for node in nodes
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules
        ]
        assert not [name for name in names if re.match("_[^_]", name)], path


def test_the_wheel_runs_the_demo_away_from_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = """
import jaxvessel.cli, jaxvessel_kernels
assert all("site" in module.__file__.split("/") for module in (jaxvessel, jaxvessel_kernels))
raise SystemExit(jaxvessel.cli.main(["demo"]))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert 0.03 < io.read_mask(tmp_path / "demo/masks/retina.jpg.png").mean() < 0.12


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    from jaxvessel.fundus.demo import sample_photograph

    (tmp_path / "photos").mkdir()
    for name in ("left.jpg", "right.jpg"):
        (tmp_path / "photos" / name).write_bytes(sample_photograph().read_bytes())
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec("\n".join(examples), names)
    assert names["results"][0].mask.any()


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_nothing_uses_xlas_fft_which_can_deadlock_under_threads():
    for folder in ("jaxvessel", "kernels"):
        for path in (ROOT / folder).rglob("*.py"):
            assert not re.search(r"\b(jnp|lax|jax\.\w+)\.fft", path.read_text()), path
