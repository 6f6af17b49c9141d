"""Boundary curves, and their forms as masks and as tables."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxvessel.errors import InputError
from jaxvessel.io import read_stack
from jaxvessel.io.tables import find_column, parse_number, read_table


@dataclass(frozen=True)
class Boundaries:
    """The choroid's two boundaries, as rows of the input: float32 (scans, columns).

    Pixel centres are whole numbers.

    `inner` is NaN where there is no RPE, as in the optic nerve head. `outer` is NaN there too,
    and where the sclera cannot be seen.

    Example:
        >>> Boundaries(np.float32([[0.5]]), np.float32([[2.5]])).mask(0, rows=4)[:, 0].tolist()
        [False, True, True, False]
    """

    inner: np.ndarray
    outer: np.ndarray

    def mask(self, scan: int, rows: int) -> np.ndarray:
        """Return the choroid of one B-scan, bool (rows, columns): inner <= row < outer."""
        z = np.arange(rows, dtype=np.float32)[:, None]
        return (z >= self.inner[scan]) & (z < self.outer[scan])

    @classmethod
    def from_masks(cls, masks: np.ndarray) -> "Boundaries":
        """Take the first and last true pixel of each column of bool (scans, rows, columns)."""
        blank = np.where(masks.any(1), np.float32(-0.5), np.float32("nan"))
        first, after = masks.argmax(1), masks.shape[1] - masks[:, ::-1].argmax(1)
        return cls(first.astype(np.float32) + blank, after.astype(np.float32) + blank)

    def to_csv(self) -> bytes:
        """Encode the curves as a table with a line for each A-scan. NaN is left empty."""
        lines = ["scan,column,inner_row,outer_row\n"]
        for scan, curves in enumerate(zip(self.inner.tolist(), self.outer.tolist(), strict=True)):
            points = enumerate(zip(*curves, strict=True))
            lines += [f"{scan},{x},{inner:.2f},{outer:.2f}\n" for x, (inner, outer) in points]
        return "".join(lines).replace("nan", "").encode()

    @classmethod
    def from_csv(cls, data: bytes, name: str, shape: tuple[int, int]) -> "Boundaries":
        """Read a table like `to_csv`'s for (scans, columns). Rows may be absent or in any order."""
        table = read_table(data, ["outer_row"], name=name)
        wanted = ["scan", "column", "inner_row", "outer_row"]
        headers = [find_column(table.columns, column) for column in wanted]
        if None in headers[shape[0] == 1 :]:
            raise InputError(f"{name} needs the columns {', '.join(wanted[shape[0] == 1 :])}")
        curves, filled = np.full((2, *shape), np.nan, np.float32), np.zeros(shape, bool)
        for line, cells in table.rows:
            scan, column, inner, outer = (
                parse_number(cells[header], f"{name}, line {line}: {header}", table.decimal_comma)
                if header
                else 0
                for header in headers
            )
            if (
                scan is None
                or column is None
                or not (0 <= scan < shape[0] and 0 <= column < shape[1])
                or scan % 1
                or column % 1
            ):
                raise InputError(
                    f"{name}, line {line}: expected a scan from 0 to {shape[0] - 1} "
                    f"and a column from 0 to {shape[1] - 1}"
                )
            place = int(scan), int(column)
            if filled[place]:
                raise InputError(f"{name}, line {line}: column {place[1]} is given twice")
            if inner is not None and outer is not None and outer < inner:
                raise InputError(f"{name}, line {line}: outer_row lies above inner_row")
            filled[place] = True
            curves[:, *place] = inner, outer
        return cls(*curves)


def read_tracing(path: Path, shape: tuple[int, ...]) -> Boundaries:
    """Read a mask, a stack of masks or a table of boundaries, for (scans, rows, columns)."""
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        traced = Boundaries.from_csv(path.read_bytes(), str(path), (shape[0], shape[2]))
        rows = np.array([traced.inner, traced.outer])
        # Microns, or a -1 for "not traced", would otherwise be scored as rows.
        if (outside := rows[(rows <= -1) | (rows > shape[1])]).size:
            raise InputError(
                f"{path} has the row {outside[0]:g}, but rows run from 0 to {shape[1] - 1}. "
                "Give pixels, and leave empty what is not traced"
            )
        return traced
    masks = read_stack(path).pixels.max(-1)
    if masks.shape != shape:
        raise InputError(
            f"{path} has (scans, rows, columns) of {masks.shape}, and the scan {shape}"
        )
    return Boundaries.from_masks(masks > masks.max() // 2)


def shown_scan(scans: int, fovea_scan: int | None) -> int:
    """Choose the B-scan that stands for a volume in pictures."""
    return scans // 2 if fovea_scan is None else fovea_scan
