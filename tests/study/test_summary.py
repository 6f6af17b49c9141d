"""`summary` on a task whose inputs are their own rows."""

import csv
import json
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import fsspec
import numpy as np
import openpyxl
import pytest

from jaxvessel import InputError, UsageError, write_report, write_summary
from jaxvessel.archive import Column, Output, Task, run_archive
from jaxvessel.cli import main
from jaxvessel.io import encode_png
from jaxvessel.metrics import repeatability
from jaxvessel.study import Measure, Protocol, Reason, Tally

FORMULA = "=HYPERLINK(1)<b>"
# participant, visit, eye, age, and the row, or None for a file that is missing
COHORT = [
    ("007", 1, "OD", 61, {"ratio": 1, "quality": 0.5}),
    ("007", 1, "right", 61, {"ratio": 2, "quality": 0.7}),
    (" 007 ", 1, "L", "", {"ratio": 6, "quality": 0.9}),
    ("007", 2, "R", 63, {"ratio": 9}),
    ("7", 1, "L", 50, {"ratio": 4, "corrected": True}),
    ("7", 1, "R", 50, {"ratio": 100, "fault": "dark"}),
    ("10", 1, "R", 40, {"ratio": None, "gap": "few"}),
    ("10", 1, "L", 40, {"ratio": 5, "quality": 0.2}),
    (FORMULA, 1, "R", 30, None),
    (FORMULA, 1, "L", 30, {"stray": True}),
    ("", 1, "L", 20, {"ratio": 8}),
]


@dataclass(frozen=True)
class Given(Task):
    name = "given"

    def columns(self):
        numbers = [Column("ratio"), Column("quality"), Column("width_px", float, "px")]
        texts = [Column(name, str) for name in ("fault", "gap", "view")]
        return [*numbers, Column("field_px", int, "px"), *texts, Column("corrected", bool)]

    def settings(self):
        return {"model": "abc123"}

    def run_files(self):
        return Protocol(
            "photograph",
            failures=[Reason("stray", "a stray file", {"reason": "stray"})],
            exclusions=[Reason("dark", "too dark", {"fault": "dark"})],
            main=[Measure("the ratio", ["ratio"], [Reason("few", "too few", {"gap": "few"})])],
            view_column="view",
            correctable=self.correctable(),
            scale_column="field_px",
            methods="Ratios were given (Doe 2000).",
            tallies=[Tally("view", "The view was", {"a": "central"})],
            references=["Doe J. Ratios. 2000."],
        ).run_files()

    def correctable(self):
        return ("masks",)

    def start(self, cores):
        return self.process

    def process(self, item):
        if "stray" in (row := json.loads(item.read())):
            raise InputError("stray")
        row |= {"corrected": True} if item.edits else {}
        files = {f"masks/{item.name}.png": encode_png(np.eye(8, dtype=bool))}
        return Output({"quality": 0.6, "field_px": 1000, "view": "a"} | row, files)


def run_cohort(root, cohort, out=None, **options):
    with (root / "list.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "Participant ID", "visit", "eye", "age"])
        for n, (*cells, row) in enumerate(cohort):
            table.writerow([f"{n:03}.json", *cells])
            if row is not None:
                (root / f"{n:03}.json").write_text(json.dumps(row))
    run_archive(Given(), root / "list.csv", out or root / "out", **options)
    return out or root / "out"


@pytest.fixture
def out(tmp_path):
    return run_cohort(tmp_path, COHORT)


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def flow_of(summary):
    return {s["code"]: (s["inputs"], s["rows"]) for s in summary.flow.to_pylist() if s["inputs"]}


@pytest.mark.parametrize(
    "eyes, repeats, expected",
    [
        ("mean", "mean", [3.75, 4, 5]),
        ("mean", "best", [4, 4, 5]),
        ("best", "mean", [6, 4, None]),
        ("right", "mean", [1.5, 4, None]),
        ("right", "best", [2, 4, None]),
        ("left", "mean", [6, 4, 5]),
        ("right-only", "mean", [1.5, None, None]),
    ],
)
def test_rules(out, eyes, repeats, expected):
    table = write_summary(
        out, "participant_id", eyes=eyes, repeats=repeats, only={"visit": 1}
    ).table
    assert table["Participant ID"].to_pylist() == ["007", "7", "10", FORMULA]
    assert table["ratio"].to_pylist() == [*expected, None]


def test_the_command_accounts_for_every_input(out, capsys):
    options = ["--by", "participant id", "visit", "--eyes", "right", "--require", "ratio"]
    assert main(["summary", str(out), *options]) == 0
    assert "5 used, for 4 of 5 rows" in capsys.readouterr().out
    codes = [row["code"] for row in read(out / "flow_inputs.csv")]
    assert " ".join(codes) == (
        "used used not_chosen used used dark few used missing_file stray no_identifier"
    )
    flow = {row["code"]: (int(row["inputs"]), int(row["rows"])) for row in read(out / "flow.csv")}
    assert all(inputs == codes.count(code) for code, (inputs, _) in flow.items())
    assert {code: rows for code, (_, rows) in flow.items() if rows} == {
        "missing_file": 1,
        "used": 4,
    }
    rows = [list(row.values()) for row in read(out / "summary.csv")]
    assert rows[0][:8] == ["007", "1", "61", "3", "2", "R", "", "false"]
    assert rows[2][:8] == ["7", "1", "50", "2", "1", "L", "dark", "true"]
    assert rows[4][:7] == [f"'{FORMULA}", "1", "30", "2", "0", "", "stray missing_file"]
    methods = (out / "methods.md").read_text()
    for fact in (
        "Ratios were given (Doe 2000). The view was central (5 photographs).",
        "1 photograph was corrected",
        "Of 11 photographs, 5 were excluded",
        "the right eye was taken, or the left",
        "Doe J. Ratios",
        "abc123",
    ):
        assert fact in methods


def test_selection_and_exclusions_can_be_chosen(out):
    summary = write_summary(out, "participant_id", keep="dark", only={"age": ["50", "40"]})
    assert summary.table["ratio"].to_pylist() == [52, 5]
    assert flow_of(summary) == {"not_selected": (7, 0), "used": (4, 2)}


def test_a_list_that_contradicts_itself_leaves_the_cell_empty(out, caplog):
    table = write_summary(out, "participant_id").table
    assert table["age"].to_pylist() == [None, "50", "40", "30"] and "eye" not in table.schema.names
    assert "age differs within 1 of the rows, such as 007" in caplog.text
    assert "both '007' and '7'" in caplog.text


def test_a_workbook_keeps_text_as_text(out):
    write_summary(out, "participant_id", xlsx=True)
    cells = openpyxl.load_workbook(out / "summary.xlsx").active["A"]
    assert [(c.value, c.data_type) for c in cells[1::3]] == [("007", "s"), (FORMULA, "s")]
    write_summary(out, "visit")
    assert not (out / "summary.xlsx").exists()  # it would tell of another summary


@pytest.mark.parametrize("name", ["methods.md", "summary.csv"])
def test_a_changed_file_is_never_replaced(out, tmp_path, name):
    write_summary(out, "participant_id")
    write_summary(out, "visit")
    (out / name).write_text("mine")
    before = {path: path.read_bytes() for path in out.glob("[!.]*.*")}
    with pytest.raises(UsageError, match=f"{name}, which someone has changed"):
        write_summary(out, "participant_id")
    write_summary(out, "participant_id", to=tmp_path / "other")
    assert {path: path.read_bytes() for path in out.glob("[!.]*.*")} == before
    assert len(read(tmp_path / "other/summary.csv")) == 4


def test_agreement_is_of_true_repeats_and_of_one_scale(tmp_path):
    rng = np.random.default_rng(0)
    values = (rng.normal(20, 2, (8, 1, 1)) + rng.normal(0, 1, (8, 2, 2))).round(3)
    cohort = [
        (n, 1, "LR"[side], 0, {"ratio": value, "width_px": value})
        for (n, side, _), value in np.ndenumerate(values)
    ]
    other_camera = {"width_px": 40.0, "field_px": 2000, "quality": 0.1}
    cohort += [cohort[0], (1, 1, "L", 0, other_camera), (8, 1, "", 0, {"ratio": 1})]
    cohort += [(8, 1, "", 0, {"ratio": 99, "view": "b"})]
    summary = write_summary(run_cohort(tmp_path, cohort), "participant_id")
    assert flow_of(summary)["duplicate"] == (1, 0)
    assert summary.table["width_px"].to_pylist()[:8] == pytest.approx(values.mean((1, 2)), 1e-5)
    assert summary.table["mixed_scale"].to_pylist() == [n == 1 for n in range(9)]
    found = {(row["comparison"], row["column"]): row for row in summary.agreement.to_pylist()}
    assert {comparison for comparison, _ in found} == {"repeats", "eyes"}
    means = values.mean(2)
    for column in "ratio", "width_px":
        repeats = repeatability(values.ravel(), np.arange(16).repeat(2))
        eyes = repeatability(means.ravel(), np.arange(8).repeat(2))
        assert found["repeats", column]["icc"] == pytest.approx(repeats.icc, 1e-5)
        assert found["eyes", column]["cv"] == pytest.approx(eyes.cv, 1e-5)
        assert found["eyes", column]["right_minus_left"] == pytest.approx(
            np.diff(means).mean(), 1e-5
        )
    assert f"repeats of an eye, ICC was {repeats.icc:.2f} for the ratio" in summary.methods


def test_an_unfinished_run_is_counted_and_called_provisional(tmp_path):
    out = run_cohort(tmp_path, COHORT, shard=(0, 2))
    assert main(["summary", str(out), "--by", "participant_id"]) == 1
    codes = [row["code"] for row in read(out / "flow_inputs.csv")]
    assert len(codes) == len(COHORT) and "not_done" in codes
    assert "Provisional" in (out / "methods.md").read_text()
    assert "not yet processed" in Path(write_report(out, pictures=0)).read_text()


def test_an_edit_counts_only_once_it_is_measured(out, tmp_path, caplog):
    def state():
        summary = write_summary(out, "participant_id")
        corrected = summary.table["corrected"][0].as_py()
        assert ("Provisional" in summary.methods) == bool(summary.not_done)
        return summary.not_done, "edit_not_measured" in flow_of(summary), corrected

    picture = out / "masks/000.json.png"
    for edit in np.ones((8, 8), bool), np.tri(8, dtype=bool):
        picture.write_bytes(encode_png(edit))
        assert state() == (1, True, False) and "as to 000.json" in caplog.text
        run_archive(Given(), tmp_path / "list.csv", out)
        assert state() == (0, False, True)
    out = shutil.copytree(out, tmp_path / "copy", copy_function=shutil.copy)
    assert state() == (0, False, True)
    (out / "masks/000.json.png").unlink()
    assert state() == (1, True, False)
    shutil.rmtree(out / "masks")
    assert state() == (0, False, True)


def test_a_participant_who_is_taken_off_the_list_leaves_the_summary(tmp_path):
    run_cohort(tmp_path, COHORT[:8])
    out = run_cohort(tmp_path, COHORT[:6])
    summary = write_summary(out, "participant_id")
    assert summary.table["Participant ID"].to_pylist() == ["007", "7"]
    assert flow_of(summary)["withdrawn"] == (2, 0)
    assert write_summary(out, "participant_id", keep="withdrawn").table.num_rows == 3


def test_parts_of_a_list_may_be_run_one_after_another(tmp_path):
    for part in "00[0-3]*", "00[4-7]*":
        out = run_cohort(tmp_path, COHORT[:8], include=part)
    assert "withdrawn" not in flow_of(write_summary(out, "participant_id"))


def test_files_may_leave_a_folder_once_they_are_done(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "a", "b":
        (file := tmp_path / "in" / name).write_text('{"ratio": 1}')
        run_archive(Given(), tmp_path / "in", tmp_path / "out")
        file.unlink()
    assert flow_of(write_summary(tmp_path / "out", "input")) == {"used": (2, 2)}


def test_accents_footers_and_rows_without_a_file(tmp_path):
    cohort = [(name, 1, "L", 1, {"ratio": n}) for n, name in enumerate(["Zo\xeb", "Zoe\u0308"])]
    out = run_cohort(tmp_path, cohort)
    with (tmp_path / "list.csv").open("a") as file:
        file.write(",Al,1,L,1\n\n,Total,,,3\n")
    run_archive(Given(), tmp_path / "list.csv", out)
    assert flow_of(write_summary(out, "participant_id")) == {"no_file": (1, 1), "used": (2, 1)}


def test_a_folder_at_a_url(tmp_path):
    out = run_cohort(tmp_path, COHORT, f"memory://{tmp_path.name}")
    for by in "visit", "participant_id":
        write_summary(out, by)
    assert fsspec.filesystem("memory").cat_file(f"{out}/summary.csv").count(b"\n") == 5


def test_nothing_usable(tmp_path):
    summary = write_summary(run_cohort(tmp_path, COHORT[8:10]), "participant_id")
    assert summary.table["n_used"].to_pylist() == [0]


@pytest.mark.parametrize(
    "options, message",
    [
        (
            {"by": "person"},
            "no column named 'person'. The list's columns are Participant ID, visit",
        ),
        ({"by": "folder"}, "empty for every input"),
        ({"eyes": "both"}, "must be one of mean"),
        ({"keep": "stray"}, "which have dark"),
        ({"require": "age"}, "not a measurement"),
        ({"only": {"visit": "3"}}, "never '3'"),
    ],
)
def test_bad_requests(out, options, message):
    with pytest.raises(UsageError, match=message):
        write_summary(out, **{"by": "visit"} | options)


@pytest.mark.parametrize(
    "kind, column",
    [("segment", "vessel_share"), ("segment_measure", "vein_arc_chord"), ("choroid", "volume_mm3")],
)
def test_released_folders(tmp_path, kind, column):
    with zipfile.ZipFile(Path(__file__).parents[1] / "report/release_0.1.0.zip") as archive:
        archive.extractall(tmp_path)
    flags = ["blurred", "exposure", "obscured", "uncertain"] * (kind == "segment_measure")
    summary = write_summary(tmp_path / kind, "input", keep=flags)
    assert summary.table[column].to_pylist()[0] > 0 and "jaxvessel 0.1.0" in summary.methods
