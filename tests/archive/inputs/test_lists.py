import os
import shutil
import zipfile

import pyarrow.parquet
import pytest
from archive_toy import Toy, make_files, rows

from jaxvessel.archive import read_results, run_archive
from jaxvessel.errors import InputError
from jaxvessel.io.tables import cell, parse_number, read_table


@pytest.fixture
def run_list(tmp_path, out):
    make_files(tmp_path, {"study/img/a.jpg": b"1", "study/img/b c.jpg": b"22", "far/d.jpg": b"333"})

    def run(text, **options):
        (tmp_path / "study/list.csv").write_text(text, encoding="utf-8")
        return run_archive(Toy(), tmp_path / "study/list.csv", out, **options)

    return run


def test_columns_are_carried_unchanged(run_list, out):
    run_list('id,path,sphere,note\n007,img/a.jpg,-1.50," é, ""x""\ny"\n1e3,img\\b c.jpg ,+2,NA\n')
    carried = [["007", "-1.50", ' é, "x"\ny'], ["1e3", "+2", "NA"]]
    table = pyarrow.parquet.read_table(out / "results.parquet")
    assert table.column_names[:7] == ["input", "status", "reason", "id", "sphere", "note", "size"]
    assert table["size"].to_pylist() == [1, 2]
    for found in (rows(out).values(), table.to_pylist(), [r.fields for r in read_results(out)]):
        assert [[row[key] for key in ("id", "sphere", "note")] for row in found] == carried


def test_a_corrected_cell_reaches_the_results(run_list, out):
    run_list("path,id\nimg/a.jpg,1\nimg/b c.jpg,2\n")
    assert run_list("path,id\nimg/a.jpg,1\nimg/b c.jpg,3\n").skipped == 1
    assert rows(out)["img/b c.jpg"]["id"] == "3"


def test_every_row_is_accounted_for(run_list, out):
    text = "scan,id\nimg/a.jpg,1\nimg/a.jpg,2\n../far/d.jpg,3\nimg/gone.jpg,4\n,5\n"
    for shard in (1, 2, 3):
        run_list(text, path_column="scan", shard=(shard, 3))
    found = {row["id"]: (row["size"], row["reason"]) for row in rows(out).values()}
    assert found == {
        "1": ("1", ""),
        "2": ("1", ""),
        "3": ("3", ""),
        "4": ("", "cannot be read: no such file"),
        "5": ("", "the row has no path"),
    }
    assert rows(out)["d.jpg"]["id"] == "3"
    assert run_list(text, path_column="scan").skipped == 3


def test_a_corrected_path_loses_its_failed_row_and_a_vanished_file_keeps_its_result(
    run_list, tmp_path, out
):
    run_list("path\nimg/a.jpg\nimg/b_c.jpg\n")
    run_archive(Toy(), tmp_path / "far", out)
    assert rows(out)["img/b_c.jpg"]["status"] == "failed"
    (tmp_path / "study/img/a.jpg").unlink()
    assert run_list("path\nimg/a.jpg\nimg/b c.jpg\n").failed == 0
    sizes = {name: row["size"] for name, row in rows(out).items()}
    assert sizes == {"img/a.jpg": "1", "img/b c.jpg": "2", "d.jpg": "3"}
    assert run_list("path\nimg/b_c.jpg\n").failed == 1
    assert rows(out)["img/b_c.jpg"]["status"] == "failed"


def test_a_row_may_name_a_folder(run_list, out):
    run_list("path,id\nimg,07\n")
    assert {n: row["id"] for n, row in rows(out).items()} == {
        "img/a.jpg": "07",
        "img/b c.jpg": "07",
    }


def test_columns_named_like_ours_are_kept_apart(run_list, out):
    run_list("path,status,size,list_size\nimg/a.jpg,case,L,x\n")
    row = rows(out)["img/a.jpg"]
    keys = ("status", "list_status", "size", "list_list_size", "list_size")
    assert [row[key] for key in keys] == ["ok", "case", "1", "L", "x"]


def test_formulas_stay_text_in_the_csv(run_list, out):
    run_list("path,=note\nimg/a.jpg,=1+1\n@x.jpg,-\n")
    assert {name: row["'=note"] for name, row in rows(out).items()} == {
        "img/a.jpg": "'=1+1",
        "'@x.jpg": "-",
    }
    assert pyarrow.parquet.read_table(out / "results.parquet")["=note"].to_pylist() == ["-", "=1+1"]


def test_companions_from_a_column(run_list, out):
    run_list("path,FOV\nimg/a.jpg,../far/d.jpg\nimg/b c.jpg,\n../far/d.jpg,gone.png\n")
    found = rows(out)
    assert (found["img/a.jpg"]["fov_text"], found["img/b c.jpg"]["status"]) == ("333", "ok")
    assert found["d.jpg"]["reason"] == "gone.png: cannot be read: no such file"


@pytest.mark.parametrize(
    "text",
    [
        "path,id\na.jpg,007\n",
        "\ufeffpath,id\r\na.jpg,007",
        "path,id\ra.jpg,007\r",
        "sep=;\npath;id\na.jpg;007\n;\n",
        'Path\t ID \t\n"a.jpg"\t007\t\n',
        "Images, visit 1\npath\n\npath,id,,\n\na.jpg,007,,\npath,id\n",
    ],
)
def test_tables_as_people_save_them(text):
    table = read_table(text.encode(), ["path"])
    assert [(row.cells[table.key], cell(row.cells, "id")) for row in table.rows] == [
        ("a.jpg", "007")
    ]


@pytest.mark.parametrize(
    "data, message",
    [
        (b"", "needs a header row"),
        (b"a.jpg,1\n", "column named path"),
        ("path\né.jpg".encode("cp1252"), "not UTF-8"),
        ("path\na.jpg".encode("utf-16"), "not UTF-8"),
        (b"path,id,ID\n", "two columns are named"),
        (b"path,id\na.jpg,1\nb,c.jpg,2\n", "line 3: 3 cells"),
        (b'path,id\na.jpg,"1\nb.jpg,2\n', "line 2.*quotes"),
    ],
)
def test_unreadable_tables_name_the_cause(data, message):
    with pytest.raises(InputError, match=f"list.csv.*{message}"):
        list(read_table(data, ["path"], name="list.csv").rows)


def test_numbers():
    known = {" 6.5": 6.5, "6,5": 6.5, "0,125": 0.125, "1E-2": 0.01, "": None, "NA": None}
    assert {text: parse_number(text, "size") for text in known} == known
    for text in ("1,234", "6 um", "inf", "1e999", "1_0"):
        with pytest.raises(InputError, match="size is"):
            parse_number(text, "size")


@pytest.mark.parametrize(("form", "suffix"), [("zip", "zip"), ("tar", "tar"), ("gztar", "tar.gz")])
def test_rows_may_name_files_inside_a_zip_or_tar(tmp_path, out, form, suffix):
    files = {"site 1/a.jpg": b"one", "b.jpg": b"three", "unlisted.jpg": b"x"}
    shutil.make_archive(tmp_path / "photos", form, make_files(tmp_path / "loose", files))
    names = [f"photos.{suffix}/{name}" for name in ("b.jpg", "gone.jpg", "site 1/a.jpg")]
    lines = [f"00{number},{name}" for number, name in enumerate(names)]
    (tmp_path / "people.csv").write_text("\n".join(["participant,path", *lines]))

    run_archive(Toy(), tmp_path / "people.csv", out)

    results = {result.name: result for result in read_results(out)}
    assert [results[name].fields["participant"] for name in names] == ["000", "001", "002"]
    assert len(results) == 3
    if form == "gztar":
        assert all("unpack it" in result.reason for result in results.values())
    else:
        assert [results[name].status for name in names] == ["ok", "failed", "ok"]
        assert [results[name].input.read() for name in names[::2]] == [b"three", b"one"]
        assert "no such file" in results[names[1]].reason
        assert run_archive(Toy(), tmp_path / "people.csv", out).skipped == 2


def test_a_column_named_fov_may_hold_degrees(run_list, tmp_path, out):
    (tmp_path / "study/45").mkdir()
    cells = ["45", "45.0", "30°", "50 deg", "N/A", "30/45", "wide"]
    assert run_list("\n".join(["path,FOV", *(f"img/a.jpg,{cell}" for cell in cells)])).done == 7
    assert sorted(row["FOV"] for row in rows(out).values()) == sorted(cells)


def test_a_workbook_and_decimal_commas(tmp_path, out):
    import openpyxl

    make_files(tmp_path, {"a.jpg": b"1", "b.jpg": b"2", "list.csv": b"path;um\nb.jpg;21,125\n"})
    book = openpyxl.Workbook()
    for row in (["path", "um"], ["a.jpg", 21.125]):
        book.active.append(row)
    book.save(tmp_path / "list.xlsx")
    run_archive(Toy(), [tmp_path / "list.xlsx", tmp_path / "list.csv"], out)
    sizes = [parse_number(r.fields["um"], "um", r.input.decimal_comma) for r in read_results(out)]
    assert sizes == [21.125, 21.125]


def test_a_list_finds_files_however_their_names_are_spelt(tmp_path, out):
    class Unflagged(zipfile.ZipInfo):  # as macOS and older Windows write them
        def _encodeFilenameFlags(self):
            return os.fsencode(self.filename), self.flag_bits

    def legacy(name, encoding):
        return os.fsdecode(name.encode(encoding))

    on_disk = {legacy("张三/左.jpg", "gbk"): "张三/左.jpg", "B.JPG": '"""b.jpg"""'}
    on_disk |= {legacy("Иванов.jpg", "cp1251"): "Иванов.jpg", "e\u0301.jpg": "é.jpg"}
    zipped = {"Müller.jpg": "Müller.jpg", legacy("李四.jpg", "gbk"): "李四.jpg"}
    make_files(tmp_path, {name: typed.encode() for name, typed in on_disk.items()})
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        for name, typed in zipped.items():
            archive.writestr(Unflagged(name), f"z.zip/{typed}".encode())
    typed = [*on_disk.values(), *(f"z.zip/{name}" for name in zipped.values())]
    make_files(tmp_path, {"list.csv": "\n".join(["path", *typed, "й.jpg", r"C:\a\c.jpg"]).encode()})
    run_archive(Toy(), tmp_path / "list.csv", out)
    found = {r.name: r.reason or r.input.read().decode() for r in read_results(out)}
    assert found.pop("й.jpg") == "cannot be read: no such file"
    assert r"C:\a\c.jpg is a path on Windows" in found.pop("c.jpg")
    assert found == {name.strip('"'): name for name in typed}
    run_archive(Toy(), tmp_path / "z.zip", tmp_path / "whole")
    assert "Müller.jpg" in rows(tmp_path / "whole")


def test_a_file_that_the_list_forgot_is_named(run_list, tmp_path, caplog):
    make_files(tmp_path / "study/img", {"notes.docx": b"1", "._a.jpg": b"1"})
    assert run_list("id,path\n1,img/a.jpg\nTotal,1\n").failed == 0
    assert f"leaves out 1 file in its folders, such as {tmp_path}/study/img/b c.jpg" in caplog.text
    caplog.clear()
    run_list("id,path\n1,img/a.jpg\n", exclude="b *")
    run_list("id,path\n1,img/a.jpg\n2,img/B C.jpg\n")
    assert "leaves out" not in caplog.text
