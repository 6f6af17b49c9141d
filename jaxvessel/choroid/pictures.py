"""Overlays and the thickness map, as uint8 RGB."""

import cv2
import numpy as np

from jaxvessel.choroid.analyse import Choroid
from jaxvessel.choroid.macula import RINGS_UM, SIDES

_INNER, _OUTER, _UNSEEN, _FOVEA = (0, 160, 255), (240, 228, 66), (255, 60, 0), (255, 255, 255)
_MAP_PX, _BAR_PX = 600, 90
_THICKEST_UM = 600  # One scale for every eye, so that maps can be compared


def overlay(choroid: Choroid, scan: int = 0) -> np.ndarray:
    """Draw one B-scan with its boundaries. The inner is red where no outer one can be seen.

    Example:
        >>> from jaxvessel import segment_choroid
        >>> overlay(segment_choroid("scans/eye.png")).shape
        (496, 768, 3)
    """
    picture = cv2.cvtColor(choroid.scan.pixels[scan], cv2.COLOR_GRAY2RGB)
    inner, outer = choroid.boundaries.inner[scan], choroid.boundaries.outer[scan]
    seen = np.isfinite(outer)
    width = max(round(picture.shape[1] / 800), 1)
    lines = (inner, ~seen, _UNSEEN), (inner, seen, _INNER), (outer, seen, _OUTER)
    for curve, where, colour in lines:
        x = np.flatnonzero(np.isfinite(curve) & where)
        points = (16 * np.stack([x, curve[x]], 1)).round().astype(np.int32)
        runs = np.split(points, np.flatnonzero(np.diff(x) > 1) + 1) if len(x) else []
        cv2.polylines(picture, runs, False, colour, width, cv2.LINE_AA, shift=4)
    fovea = choroid.measurer.fovea
    if fovea and fovea[0] == scan and seen[column := fovea[1]]:
        ends = ((column, round(curve[column])) for curve in (inner, outer))
        cv2.line(picture, next(ends), next(ends), _FOVEA, width)
    return picture


def thickness_map(choroid: Choroid) -> np.ndarray | None:
    """Draw a raster's thickness under the ETDRS grid, or return None if it has no spacing.

    Example:
        >>> from jaxvessel.choroid import make_phantom, segment_choroid
        >>> raster = make_phantom(shape=(2, 496, 768))
        >>> thickness_map(segment_choroid(raster.pixels, spacing_um=raster.spacing_um)).shape
        (600, 690, 3)
    """
    measurer, grid = choroid.measurer, choroid.measurer.grid
    if grid is None:
        return None
    # Microns on the fundus, for a step in (column, scan)
    to_fundus = grid.axes.T * np.array(grid.step_um[::-1])
    centre = np.array(grid.centre[::-1])
    corners = np.array([[x, y] for x in (0, grid.shape[1]) for y in (0, grid.shape[0])]) - 0.5
    reach_um = max(abs((corners - centre) @ to_fundus.T).max(), 1.1 * RINGS_UM[-1])
    scale, middle = _MAP_PX / 2 / reach_um, _MAP_PX // 2
    warp = np.column_stack([scale * to_fundus, middle - scale * to_fundus @ centre])
    thickness = cv2.warpAffine(
        (measurer.thickness_px * measurer.spacing[0]).astype(np.float32),
        warp,
        (_MAP_PX + _BAR_PX, _MAP_PX),
        flags=cv2.INTER_NEAREST,
        borderValue=(np.nan,),
    )
    thickness[50:-50, _MAP_PX + 10 : _MAP_PX + 30] = np.linspace(_THICKEST_UM, 0, _MAP_PX - 100)[
        :, None
    ]
    shade = (np.nan_to_num(thickness) / _THICKEST_UM).clip(0, 1) * 255
    picture = cv2.applyColorMap(shade.astype(np.uint8), cv2.COLORMAP_VIRIDIS)[..., ::-1].copy()
    picture[np.isnan(thickness)] = 60
    for um in range(0, _THICKEST_UM + 1, 100):
        _write(
            picture,
            str(um),
            complex(_MAP_PX + 55, _MAP_PX - 50 - um / _THICKEST_UM * (_MAP_PX - 100)),
        )
    _write(picture, "um", complex(_MAP_PX + 45, 22))

    origin = complex(middle, middle)
    for radius_um in RINGS_UM:
        cv2.circle(picture, (middle, middle), round(radius_um * scale), _FOVEA, 1, cv2.LINE_AA)
    places = {"centre": origin}
    letters = {"R": "SNIT", "L": "STIN", None: "S I "}[choroid.scan.laterality]
    for i, side in enumerate(SIDES):
        way = 1j ** (i - 1) * scale
        ends = (_point(origin + way * 1j**0.5 * radius) for radius in RINGS_UM[::2])
        cv2.line(picture, next(ends), next(ends), _FOVEA, 1, cv2.LINE_AA)
        places |= {f"inner_{side}": origin + way * 1000, f"outer_{side}": origin + way * 2250}
        if i % 2 or choroid.scan.axes is not None:
            _write(picture, letters[i], origin + way / scale * (middle - 12))
    for name, place in places.items():
        mean, coverage = (measurer.fields[name][key] for key in ("thickness_um", "coverage"))
        _write(picture, f"{mean:.0f}" if np.isfinite(mean) else "-", place - 8j)
        _write(picture, f"{coverage:.0%}", place + 9j, 0.38)
    return picture


def _point(place: complex) -> tuple[int, int]:
    return round(place.real), round(place.imag)


def _write(picture: np.ndarray, text: str, centre: complex, size: float = 0.5) -> None:
    (width, height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, size, 1)
    corner = centre - complex(width, -height) / 2
    for shift, colour in (1 + 1j, (0, 0, 0)), (0, _FOVEA):
        cv2.putText(
            picture,
            text,
            _point(corner + shift),
            cv2.FONT_HERSHEY_SIMPLEX,
            size,
            colour,
            1,
            cv2.LINE_AA,
        )
