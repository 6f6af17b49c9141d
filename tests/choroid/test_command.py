import csv
import pickle
import re
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile

from jaxvessel import InputError, load_model, write_summary
from jaxvessel.choroid import Boundaries, Options, choroid_archive, evaluate_tracings
from jaxvessel.choroid.columns import COLUMNS
from jaxvessel.choroid.task import ChoroidTask
from jaxvessel.cli import main
from jaxvessel.io import read_image, read_mask

DOCS = Path(__file__).parents[2] / "docs/choroid.md"


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["input"]: row for row in csv.DictReader(file)}


def run(*words):
    return main([str(word) for word in words])


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, line, raster, vol_bytes):
    root = tmp_path_factory.mktemp("mixed")
    (folder := root / "in").mkdir()
    (folder / "cube.vol").write_bytes(vol_bytes(raster.pixels, raster.spacing_um))
    (folder / "star.vol").write_bytes(vol_bytes(raster.pixels[4:8], raster.spacing_um, kind=5))
    (folder / "cut.vol").write_bytes(vol_bytes(line.pixels)[:9999])
    cv2.imwrite(folder / "line.png", line.pixels[0])
    assert run("choroid", folder, "-o", root / "out", "--overlays", "--quiet") == 1
    return root


def test_every_input_has_a_row_with_what_its_geometry_allows(mixed, line, raster):
    rows = table(mixed / "out/results.csv")
    assert rows["cut.vol"]["status"] == "failed"
    assert "truncated" in rows["cut.vol"]["reason"]
    cube, star, picture = rows["cube.vol"], rows["star.vol"], rows["line.png"]
    assert float(cube["volume_mm3"]) == pytest.approx(raster.volume_mm3, rel=0.03)
    assert float(cube["subfoveal_thickness_um"]) == pytest.approx(280, abs=12)
    assert float(cube["etdrs_centre_um"]) > float(cube["etdrs_outer_nasal_um"]) + 25
    assert (cube["fovea_scan"], cube["laterality"], cube["flags"]) == ("6", "L", "")
    assert star["thickness_um"]
    assert (star["volume_mm3"], star["flags"]) == ("", "a radial scan has no volume")
    assert float(picture["thickness_px"]) == pytest.approx(
        (line.outer - line.inner).mean(), rel=0.03
    )
    assert picture["thickness_um"] == picture["area_mm2"] == picture["axial_um"] == ""


def test_the_files_agree_with_the_row_and_name_no_patient(mixed, raster):
    out, row = mixed / "out", table(mixed / "out/results.csv")["line.png"]
    mask, lumen = (read_mask(out / kind / "line.png.png") for kind in ("masks", "lumens"))
    assert mask.shape == read_image(out / "overlays/line.png.png").shape == (496, 768)
    assert mask.sum() == pytest.approx(float(row["area_px"]), rel=0.005)
    assert lumen.sum() / mask.sum() == pytest.approx(float(row["cvi"]))
    assert tifffile.imread(out / "masks/cube.vol.tif").shape == raster.pixels.shape
    assert tifffile.imread(out / "overlays/cube.vol.tif").shape == (*raster.pixels.shape, 3)
    assert len((out / "scans/cube.vol.csv").read_text().splitlines()) == 14
    assert [path.name for path in out.glob("maps/*")] == ["cube.vol.png"]
    assert not any(b"PATIENT" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_a_rerun_resumes_and_refuses_another_spacing(mixed):
    again = choroid_archive(mixed / "in", mixed / "out", overlays=True)
    assert (again.done, again.skipped, again.failed) == (0, 3, 1)
    words = "choroid", mixed / "in", "-o", mixed / "out", "--overlays"
    assert run(*words, "--spacing-um", 4, 12) == 2
    assert run(*words, "--method", "vupparaboina") == 2
    task = ChoroidTask(Options(spacing_um=(4, 12)), load_model("choroid"))
    assert pickle.loads(pickle.dumps(task)).settings() == task.settings()  # As on Ray


def test_the_report_shows_each_result(mixed):
    assert run("report", mixed / "out") == 0
    page = (mixed / "out/report.html").read_text()
    assert page.count("data:image/jpeg") >= 6
    assert "No picture" not in page


def test_the_summary_states_the_method_and_why_values_are_missing(mixed, tmp_path):
    summary = write_summary(mixed / "out", "input", require="volume_mm3", to=tmp_path)
    flow = {step["code"]: step["inputs"] for step in summary.flow.to_pylist() if step["inputs"]}
    assert flow == {"failed": 1, "no_spacing": 1, "no_raster": 1, "used": 1}
    assert "traced by a U-Net" in summary.methods and "raster (1 scan)" in summary.methods
    assert "fovea_column" not in summary.table.schema.names


def test_stacks_and_slices_in_a_zip_give_one_volume_each(tmp_path, raster):
    (tmp_path / "in/slices").mkdir(parents=True)
    for i, scan in enumerate(raster.pixels[8:12], 8):
        tifffile.imwrite(tmp_path / f"in/slices/b{i}.tif", scan)
    for i in 1, 2:
        tifffile.imwrite(tmp_path / f"in/eye{i}.tif", raster.pixels[8:12], photometric="minisblack")
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for path in (tmp_path / "in").rglob("*.tif"):
            archive.write(path, path.relative_to(tmp_path / "in"))
    choroid_archive(tmp_path / "in.zip", tmp_path / "out", spacing_um=raster.spacing_um)
    volumes = {
        k: float(row["volume_mm3"]) for k, row in table(tmp_path / "out/results.csv").items()
    }
    assert volumes == dict.fromkeys(["eye1.tif", "eye2.tif", "slices"], volumes["slices"])


def test_a_list_gives_each_scan_its_own_spacing(tmp_path, line):
    for name in "abc":
        cv2.imwrite(tmp_path / f"{name}.png", line.pixels[0])
    (tmp_path / "list.csv").write_text(
        "path;Lateral um;eye;fovea_column\na.png;;O.S.;100\nb.png;12,100;2;\nc.png;0,0115;;\n"
    )
    choroid_archive(tmp_path / "list.csv", tmp_path / "out", spacing_um=(3.87, 11))
    a, b, c = table(tmp_path / "out/results.csv").values()
    assert float(b["area_mm2"]) / float(a["area_mm2"]) == pytest.approx(1.1)
    assert (a["laterality"], a["fovea_column"], b["laterality"]) == ("L", "100", "")
    assert "lateral spacing of 0.0115 um is implausible" in c["reason"]


def test_evaluate_scores_tracings_of_either_form(mixed, raster, tmp_path, capsys):
    table_of_cube = (mixed / "out/boundaries/cube.vol.csv").read_bytes()
    found = Boundaries.from_csv(table_of_cube, "cube", raster.inner.shape)
    first, second = (Boundaries(found.inner, found.outer + rows) for rows in (4, 6))
    (tmp_path / "first.csv").write_bytes(first.to_csv())
    tifffile.imwrite(tmp_path / "second.tif", np.array([second.mask(i, 496) for i in range(13)]))
    (index := tmp_path / "index.csv").write_text(
        "input,manual1,manual2\ncube.vol,first.csv,second.tif\ncut.vol,first.csv,\nstar.vol,second.tif,\n"
    )
    assert run("evaluate", index, "--results", mixed / "out", "-o", tmp_path / "scores") == 1
    assert "QMAVD" in capsys.readouterr().out
    assert read_image(tmp_path / "scores/bland_altman.png").shape[1] > 1000
    assert list(table(tmp_path / "scores/agreement_failures.csv")) == ["cut.vol", "star.vol"]
    volumes = table(tmp_path / "scores/agreement_volumes.csv")
    assert float(volumes["(all)"]["qmavd"]) == pytest.approx(5 / 2, abs=0.25)
    auto, ref = evaluate_tracings(index, mixed / "out").inputs
    assert auto["outer_bias"] == pytest.approx(-5 * 3.87, abs=0.2)
    assert ref["outer_bias"] == pytest.approx(-2 * 3.87, abs=0.1)


def test_a_tracing_that_is_not_in_rows_is_not_scored(mixed, line, tmp_path):
    (index := tmp_path / "index.csv").write_text("input,manual1\nline.png,a.csv\n")
    inner, outer = line.inner.copy(), line.outer.copy()
    (tmp_path / "a.csv").write_bytes(Boundaries(inner, outer).to_csv())
    assert evaluate_tracings(index, mixed / "out").inputs[0]["dice"] > 0.95
    inner[0, :50] = outer[0, :50] = -1
    for wrong in Boundaries(inner, outer), Boundaries(3.87 * line.inner, 3.87 * line.outer):
        (tmp_path / "a.csv").write_bytes(wrong.to_csv())
        with pytest.raises(InputError, match=r"no input could be scored.*run from 0 to 495"):
            evaluate_tracings(index, mixed / "out")


def test_the_docs_examples_run_and_name_every_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = DOCS.read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    assert names["found"].measurements["volume_mm3"] == pytest.approx(
        names["eye"].volume_mm3, rel=0.03
    )
    assert table(tmp_path / "out/results.csv")["eye.tif"]["status"] == "ok"
    assert [c.name for c in COLUMNS if "etdrs" not in c.name and f"`{c.name}`" not in text] == []
