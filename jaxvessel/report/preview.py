"""How a task asks for its results to be drawn. It is plain data, kept in the output folder."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from jaxvessel.archive import storage
from jaxvessel.errors import UsageError

FILE = "preview.json"

Style = Literal["fill", "outline", "colours", "regions", "picture"]
Sharp = Literal["hull", "near", "all"]


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


@dataclass(frozen=True)
class Layer:
    """One of a result's files, drawn over its input.

    Attributes:
        folder: The folder that the file lies below: a picture, a TIFF stack or an HDF5 file.
        style: "fill" paints a mask in `colour`, and "outline" paints its rim. "regions" tints
            and outlines every label but 0. "colours" shows a picture's own colours on a grey
            input, in place of the layers before it. "picture" is a finished drawing on the input,
            which is shown in place of all other layers and rings.
        colour: Red, green and blue, from 0 to 255.
        dataset: The array's key, if the file is HDF5.

    >>> Layer("disc", "outline", colour=(255, 255, 0)).style
    'outline'
    """

    folder: str
    style: Style = "fill"
    colour: tuple[int, int, int] = (0, 255, 255)
    dataset: str = ""

    def __post_init__(self) -> None:
        _check_choice("style", self.style, get_args(Style))
        if len(self.colour) != 3 or not all(0 <= level <= 255 for level in self.colour):
            raise UsageError(f"a colour is three levels from 0 to 255, not {self.colour}")


@dataclass(frozen=True)
class Ring:
    """A circle that is drawn from three columns in the input's pixels, if none of them is empty.

    Attributes:
        x, y: The columns that hold its centre.
        diameter: The column that holds its diameter, once that is multiplied by `times`.
        colour: Red, green and blue, from 0 to 255.

    >>> Preview(rings=(Ring("disc_x_px", "disc_y_px", "disc_diameter_px", times=3),)).rings[0].times
    3
    """

    x: str
    y: str
    diameter: str
    times: float = 1.0
    colour: tuple[int, int, int] = (255, 255, 255)


@dataclass(frozen=True)
class Preview:
    """What the report shows of each result. A task returns `run_files()` from its own.

    Attributes:
        layers: Drawn in order. A layer is left out for a result that has no such file.
        background: The folder of a picture to draw on. By default that is the input.
        datasets: The keys to look for, in order, in an input that is HDF5 or Zarr.
        beside: The folder of a chart to show at the side, which is never blurred.
        slice_column: The column that says which slice of a volume to show. By default, and
            where it is empty, that is the middle one.
        sharp: What is spared the blur that hides burnt-in names: the convex "hull" of the
            layers, a band "near" them, or "all" of the picture.
        sharp_within: The folder of a mask that `sharp` refers to, in place of the layers.
        not_ranked: Columns in which an unusual value does not make a result one of the worst.
        rings: Drawn over the layers.
        legend: Says what the colours mean.

    >>> list(Preview((Layer("labels", "regions"),)).run_files())
    ['preview.json']
    """

    layers: tuple[Layer, ...] = ()
    background: str = ""
    datasets: tuple[str, ...] = ()
    beside: str = ""
    slice_column: str = ""
    sharp: Sharp = "hull"
    sharp_within: str = ""
    not_ranked: tuple[str, ...] = ()
    rings: tuple[Ring, ...] = ()
    legend: str = ""

    def __post_init__(self) -> None:
        _check_choice("sharp", self.sharp, get_args(Sharp))

    def run_files(self) -> dict[str, bytes]:
        """Return the file that tells the report of this preview, by its name."""
        return {FILE: json.dumps(asdict(self), indent=2).encode() + b"\n"}


_MASKS = (Layer("masks"), Layer("av", "colours"), Layer("disc", "outline", (255, 255, 0)))
# Release 0.1.0 declared no previews. Each kind of folder that it wrote is known by two columns.
_UNDECLARED = {
    ("vessel_share", "fov_diameter_px"): Preview(
        _MASKS, sharp_within="fov", not_ranked=("width_px", "height_px", "fov_diameter_px")
    ),
    ("avr", "fov_source"): Preview(sharp="all", not_ranked=("fov_diameter_px",)),
    ("subfoveal_thickness_um", "fovea_scan"): Preview(
        (Layer("masks", "regions"),),
        background="overlays",
        beside="maps",
        slice_column="fovea_scan",
        sharp="near",
    ),
    ("fragment_count", "segment_count"): Preview(
        (Layer("segments", "regions", dataset="segments"),),
        datasets=("raw", "boundary"),
        sharp="all",
    ),
}


def read_preview(folder: storage.Folder, columns: Collection[str]) -> Preview:
    """Return the preview of an output folder. Without one, `masks/` is drawn on the inputs."""
    try:
        content = storage.read_file(folder.path(FILE))
    except FileNotFoundError:
        known = (preview for marks, preview in _UNDECLARED.items() if set(marks) <= set(columns))
        return next(known, Preview(_MASKS))
    try:
        values = json.loads(content)
        layers = [_from_json(Layer, layer) for layer in values.pop("layers", ())]
        rings = [_from_json(Ring, ring) for ring in values.pop("rings", ())]
        return _from_json(Preview, values | {"layers": layers, "rings": rings})
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{folder.path(FILE)} is damaged: {error}") from None


def _from_json(kind: type, values: dict[str, Any]) -> Any:
    return kind(**{key: tuple(v) if isinstance(v, list) else v for key, v in values.items()})
