import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def run_example(page):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    exec(code, names := {})
    return names


def test_images():
    assert run_example("images.md")["image"].shape == (1411, 1411)


def test_som():
    assert 0.03 < run_example("som.md")["result"].vessel_share < 0.2


def test_evaluation(data_dir, monkeypatch):
    monkeypatch.chdir(data_dir / "fundus")
    assert run_example("evaluation.md")["scores"].score("DRIVE")["dice"] == pytest.approx(
        0.789, 1e-3
    )
