"""An OCT scan with what is known of its geometry, and what a user may say about it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxvessel.errors import InputError, UsageError
from jaxvessel.io.sides import parse_side
from jaxvessel.models import Model

STAGES = ("hessian", "voting", "ssim", "neighbours")
METHODS = ("network", "vupparaboina")
PATTERNS = ("line", "circle", "radial", "raster")
# Wide enough for any eye scanner, yet millimetres and printing resolutions fall outside.
SPACING_LIMITS_UM = {"axial": (0.5, 30.0), "lateral": (1.0, 100.0), "between-scan": (1.0, 2000.0)}
# On the fundus as an examiner sees it, (rightwards, downwards): along a B-scan, then across them.
_AXES = {"superior": ((1.0, 0.0), (0.0, 1.0)), "inferior": ((1.0, 0.0), (0.0, -1.0))}

Spacing = tuple[float | None, float | None, float | None]


@dataclass(frozen=True)
class Scan:
    """B-scans as uint8 (scans, rows, columns), vitreous at the top, tissue bright.

    >>> Scan(np.zeros((25, 496, 512), np.uint8), (3.87, 11.5, 240), "raster").is_raster
    True
    """

    pixels: np.ndarray
    spacing_um: Spacing = (None, None, None)  # Axial, lateral and between scans
    pattern: str | None = None  # One of PATTERNS, if known
    laterality: str | None = None  # "L" or "R"
    axes: np.ndarray | None = None  # Of a raster, as in _AXES
    device_inner: np.ndarray | None = None  # The device's own Bruch's membrane, (scans, columns)
    name: str = "array"
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.pixels.dtype != np.uint8 or self.pixels.ndim != 3 or not self.pixels.size:
            raise InputError(
                f"{self.name}: expected uint8 (scans, rows, columns) with some pixels, "
                f"not {self.pixels.dtype} {self.pixels.shape}"
            )

    @property
    def is_raster(self) -> bool:
        """Whether the B-scans are parallel and evenly spaced."""
        return self.pattern == "raster" and len(self.pixels) > 1


@dataclass(frozen=True)
class Options:
    """What a user knows or wants. Each field is an option of `jaxvessel choroid`.

    >>> known = Options(spacing_um=(3.87, 11.5), eye="OS")
    >>> scan = known.applied_to(Scan(np.zeros((1, 496, 768), np.uint8)))
    >>> scan.spacing_um, scan.laterality, scan.pattern
    ((3.87, 11.5, None), 'L', 'line')
    """

    spacing_um: Sequence[float] | None = None
    pattern: str | None = None
    eye: str | None = None
    first_scan: str | None = None
    fovea: Sequence[float] | None = None  # Column, then the B-scan of a volume; from 0
    series: int | None = None
    without: Sequence[str] = ()
    min_coverage: float = 0.75
    method: str | None = None  # The network, unless `without` names a stage of the other method
    model: str | os.PathLike[str] | Model = "choroid"

    def __post_init__(self) -> None:
        if isinstance(self.without, str):
            object.__setattr__(self, "without", (self.without,))
        if self.spacing_um is not None:
            if np.shape(self.spacing_um) not in ((2,), (3,)):
                raise UsageError("give the spacing as AXIAL LATERAL [BETWEEN_SCANS], in microns")
            for value, (axis, limits) in zip(
                self.spacing_um, SPACING_LIMITS_UM.items(), strict=False
            ):
                if not limits[0] <= value <= limits[1]:
                    raise UsageError(
                        f"the {axis} spacing of {value:g} um is implausible: "
                        f"give microns, from {limits[0]:g} to {limits[1]:g}"
                    )
        _check_choice("pattern", self.pattern, PATTERNS)
        if self.eye and not parse_side(self.eye):
            raise UsageError(f"the eye is {self.eye!r}, but must be L or R, or a word such as OS")
        _check_choice("first scan", self.first_scan, _AXES)
        for stage in self.without:
            _check_choice("stage", stage, STAGES)
        _check_choice("method", self.method, METHODS)
        filters = sorted(set(self.without) - {"neighbours"})
        if filters and self.method == "network":
            raise UsageError(f"{filters[0]} is a stage of the method vupparaboina, not the network")
        object.__setattr__(self, "method", self.method or METHODS[bool(filters)])
        if self.fovea is not None and not (
            np.shape(self.fovea) in ((1,), (2,)) and all(0 <= n < 1e9 for n in self.fovea)
        ):
            raise UsageError("give the fovea as COLUMN [SCAN], counting from 0")
        if not 0 <= self.min_coverage <= 1:
            raise UsageError(
                f"the least coverage is a share from 0 to 1, not {self.min_coverage:g}"
            )

    def applied_to(self, scan: Scan) -> Scan:
        """Return the scan with its geometry settled. The user's spacing outranks the file's."""
        spacing, notes = list(scan.spacing_um), list(scan.notes)
        for i, (axis, (low, high)) in enumerate(SPACING_LIMITS_UM.items()):
            stated = spacing[i]
            if stated is not None and not low <= stated <= high:
                spacing[i] = None
            if self.spacing_um is not None and i < len(self.spacing_um):
                if spacing[i] and stated and abs(self.spacing_um[i] / stated - 1) > 0.01:
                    notes.append(f"the file's {axis} spacing was overridden")
                spacing[i] = float(self.spacing_um[i])
            elif stated and spacing[i] is None:
                notes.append(f"the file's {axis} spacing is implausible")

        pattern = scan.pattern or self.pattern
        if len(scan.pixels) == 1:
            pattern = "circle" if pattern == "circle" else "line"
        elif pattern is None and spacing[2]:
            pattern = "raster"
        axes = np.array(_AXES[self.first_scan]) if self.first_scan else None
        return replace(
            scan,
            spacing_um=(spacing[0], spacing[1], spacing[2] if pattern == "raster" else None),
            pattern=pattern,
            laterality=scan.laterality or parse_side(self.eye or ""),
            axes=axes if scan.axes is None else scan.axes,
            notes=tuple(notes),
        )


def _check_choice(what: str, value: str | None, choices: Any) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"the {what} is {value!r}, but must be one of {', '.join(choices)}")


def layout(lines: np.ndarray) -> tuple[str | None, float | None, np.ndarray | None]:
    """Work out the pattern, and a raster's step and axes, from (scans, start and end, x and y)."""
    if len(lines) < 2 or not (abs(lines) < 1e9).all():
        return None, None, None
    along = lines[:, 1] - lines[:, 0]
    lengths = np.linalg.norm(along, axis=1, keepdims=True)
    if not lengths.all():
        return None, None, None
    along = along / lengths
    if (along @ along[0]).min() < 0.999:
        return "radial", None, None
    normal = np.array([-along[0, 1], along[0, 0]])
    steps = np.diff(lines[:, 0] @ normal)
    step = float(steps.mean())
    if not np.abs(steps - step).max() < 0.25 * abs(step):
        return None, None, None
    return "raster", abs(step), np.array([along[0], normal * np.sign(step)])
