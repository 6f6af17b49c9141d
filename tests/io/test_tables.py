import datetime
import io
import zipfile

import openpyxl
import pytest

from jaxvessel import InputError
from jaxvessel.io.tables import cell, parse_number, read_table


def workbook(hidden=(), **sheets):
    """Each sheet is a list of rows. A cell may be a pair of a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for r, row in enumerate(rows, 1):
            for c, value in enumerate(row, 1):
                if isinstance(value, tuple):
                    sheet.cell(r, c, value[0]).number_format = value[1]
                else:
                    sheet.cell(r, c, value)
    book.save(file := io.BytesIO())
    return file.getvalue()


def cells(data):
    data = data.encode() if isinstance(data, str) else data
    return [row.cells for row in read_table(data, ["path"], name="list").rows]


def test_cells_of_a_workbook_read_as_excel_shows_them():
    shown = [
        ("00417", "00417"),
        (417, "417"),
        (417.0, "417"),
        ((417, "00000"), "00417"),
        ((1234567, "00000"), "1234567"),
        ((417, '"P"0000'), "P0417"),
        ((12417, r"000\-000"), "012-417"),
        ((417, "#,##0.00"), "417"),
        ((21, '0" um"'), "21"),
        (123456789012345, "123456789012345"),
        ((21.125, "0.0"), "21.125"),
        (0.1 + 0.2, "0.3"),
        ((0.07, "0%"), "7%"),
        (True, "TRUE"),
        (None, ""),
        ("#N/A", "#N/A"),
        (datetime.date(2024, 2, 1), "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "2024-02-01 09:30:00"),
    ]
    data = workbook(a=[["path", "id"], *(["a.jpg", value] for value, _ in shown)])
    assert [row["id"] for row in cells(data)] == [text for _, text in shown]


def test_the_sheet_with_the_table_is_found():
    table = [["Visit 1"], [], [None, "id", "Path"], [None, 1, "a.jpg", "blurry"]]
    data = workbook(
        cover=[["A study"]],
        dictionary=[["column", "meaning"], ["path", "The file"], ["id", "The participant"]],
        old=[["path"], ["b.jpg"]],
        photographs=table,
        hidden=["old"],
    )
    assert list(read_table(data, ["path"]).rows) == [
        (4, {"column_1": "", "id": "1", "Path": "a.jpg", "column_4": "blurry"})
    ]


def test_rows_outside_a_sheets_stated_range_are_read():
    source = zipfile.ZipFile(io.BytesIO(workbook(a=[["path"], ["a.jpg"], ["b.jpg"]])))
    assert b'ref="A1:A3"' in source.read("xl/worksheets/sheet1.xml")
    with zipfile.ZipFile(file := io.BytesIO(), "w") as changed:
        for part in source.namelist():
            changed.writestr(part, source.read(part).replace(b'ref="A1:A3"', b'ref="A1:A2"'))
    assert cells(file.getvalue()) == [{"path": "a.jpg"}, {"path": "b.jpg"}]


@pytest.mark.parametrize(
    "text",
    [
        'id, path\n1, "a b.jpg"\n',
        'id,path\n1,"""a b.jpg"""\n',
        '#TYPE System.IO.FileInfo\r\n"id","Path"\r\n"1","a b.jpg"\r\n',
        ",id,path\n0,1,a b.jpg\n",
        "id,path,\n1,a b.jpg,blurry\n",
        "Path,,\nid,path,note\n1,a b.jpg,\n",
        'id,note,path\n1,"blurry, dark\nretake, soon",a b.jpg\n',
    ],
)
def test_lists_from_windows_and_pandas(text):
    assert [(cell(row, "id"), cell(row, "path")) for row in cells(text)] == [("1", "a b.jpg")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("path\na.jpg".encode("utf-16-le"), "not UTF-8"),
        ('id,note,path\n1,"5 ft,a.jpg\n2,tall",b.JPG\n', "line 2: a cell swallows"),
        (workbook(a=[["path"], ["a.jpg"]], b=[["path"], ["b.jpg"]]), "sheets 'a' and 'b'"),
        (workbook(a=[["photo"], ["a.jpg"]]), "column named path"),
        (workbook(a=[["path"], ["a.jpg"]])[:900], "damaged"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "old .xls"),
    ],
    ids=range(6),
)
def test_ambiguous_and_unreadable_tables_name_the_cause(data, cause):
    with pytest.raises(InputError, match=f"^list.*{cause}"):
        cells(data)


@pytest.mark.parametrize(
    ("data", "size"),
    [
        (b"path;size\na;21,125\n", 21.125),
        (b"path;size\na;21.125\n", 21.125),
        (b"path\tsize\na\t21,125\nb\t21,12\n", 21.125),
        (b'path,size,age\na,"21,125","54,5"\n', 21.125),
        (workbook(a=[["path", "size"], ["a", 21.125]]), 21.125),
        (workbook(a=[["path", "size"], ["a", "21,125"], ["b", "6,5"]]), 21.125),
        (b"path\tsize\na\t21,125\n", None),
        (b"path\tsize\tgrades\na\t21,125\t1,2\nb\t6.5\t\n", None),
        (workbook(a=[["path", "size"], ["a", "21,125"]]), None),
    ],
    ids=range(9),
)
def test_a_comma_marks_decimals_only_where_the_table_shows_it(data, size):
    table = read_table(data, ["path"])
    text = next(table.rows).cells["size"]
    if size:
        assert parse_number(text, "size", table.decimal_comma) == size
    else:
        with pytest.raises(InputError, match="decimals or thousands"):
            parse_number(text, "size", table.decimal_comma)


@pytest.mark.parametrize(
    "extra",
    [
        ["Total", "", ""],
        ["Total", "115", "2"],
        ["", "Grand Total", "2 files"],
        ["n = 2", "", ""],
        ["Notes: 7 did not attend", "", ""],
        ["Note:", "", "7 did not attend"],
        ["Source: see 2024/protocol.pdf", "", ""],
        ["Exported by the clinic", "", ""],
        ["* estimated", "", ""],
        ["```", "", ""],
    ],
    ids=str,
)
@pytest.mark.parametrize("path_first", [False, True])
def test_totals_and_notes_are_passed_over_and_named(extra, path_first, caplog):
    rows = [["id", "age", "path"], ["1", "60", "a.jpg"], ["2", "55", "b.jpg"]]
    rows = [row[::-1] if path_first else row for row in rows]
    for lines, line in ([*rows, [], extra], 5), ([*rows[:2], extra, rows[2]], 3):
        for data in "\n".join(map(",".join, lines)), workbook(a=lines):
            caplog.clear()
            assert [row["id"] for row in cells(data)] == ["1", "2"]
            assert f"list: passed over line {line} as totals" in caplog.text


def test_units_and_a_note_with_commas_are_passed_over():
    found = cells("path,size,age\n,µm,(years)\na.jpg,6,60\nNotes: 7, 8, 9, 10 and 11 moved\n")
    assert found == [{"path": "a.jpg", "size": "6", "age": "60"}]


@pytest.mark.parametrize(
    "text",
    [
        "id,path\n1,a.jpg\n0021,\n",
        "id,path\n1,a.jpg\nTotal,total.jpg\n",
        "id,path\n1,a.jpg\n2,not taken that day\n",
        "id,path\nSum,first cube\nMean,second cube\n",
        "path\nvisit 1 left eye\nnotes on the cube\n",
        "path\na.jpg\nsite 2/visit 1 left\n",
        "id,age,path\n1,60,1001\nSum,55,1002\n",
    ],
)
def test_rows_that_only_resemble_notes_are_data(text, caplog):
    assert len(cells(text)) == 2 and not caplog.text


def test_columns_are_found_however_they_are_punctuated():
    for header in "Pixel size (µm)", "PixelSizeUm", "pixel.size.um":
        assert cell({"age": "1", header: "6.5"}, "pixel_size_um") == "6.5"
    assert cell({"Eye (L/R)": "L"}, "eye") == "L" and cell({"Eye (dominant)": "L"}, "eye") == ""
    assert cell({"BP+": "1", "BP-": "2"}, "bp") == "" and cell({"a.b": "1", "ab": "2"}, "AB") == "2"
