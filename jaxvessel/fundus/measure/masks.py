"""Measures masks that were drawn, corrected or made by another program."""

import os
from contextlib import suppress

import cv2
import numpy as np

from jaxvessel.errors import InputError, UsageError
from jaxvessel.fundus.field import field_diameter_px
from jaxvessel.fundus.frame import Frame, Picture, read_frame
from jaxvessel.fundus.measure.columns import KINDS, Row
from jaxvessel.fundus.measure.disc import find_disc
from jaxvessel.fundus.measure.graph import build_graph, class_graphs, unit_px
from jaxvessel.fundus.measure.morphometry import measure_retina
from jaxvessel.fundus.measure.pictures import as_runs, read_retina
from jaxvessel.fundus.measure.pixel_size import Scale
from jaxvessel.fundus.measure.retina import Retina
from jaxvessel.fundus.measure.widths import mask_widths
from jaxvessel.io import Source, as_pixels, read_image, read_mask
from jaxvessel_kernels.vessel_classes import ARTERY, VEIN

MaskLike = Source | np.ndarray
_SMALLEST_FIELD = 0.25  # of the frame
_MOST_GREY = 0.2  # the share of middle tones that a probability map stays under
_FULL_FRAME = 0.9  # of the frame; a round field fills less, even with its top and bottom cut off
_HULL_PX = 300  # a side of this many samples is enough to judge that
_DENSEST = 0.5  # vessels cover a fifth of a retina at most


def measure_masks(
    vessels: MaskLike | None = None,
    *,
    av: MaskLike | None = None,
    artery: MaskLike | None = None,
    vein: MaskLike | None = None,
    disc: MaskLike | None = None,
    fov: MaskLike | None = None,
    photograph: Picture | None = None,
    pixel_size_um: float | None = None,
    disc_diameter_um: float | None = None,
) -> Row:
    """Measure one eye's masks. Returns a value, or None, for each of `MASK_COLUMNS`.

    Each mask is a file or an (h, w) array, white on black, and all have one size. Floats from
    0 to 1 are taken as probabilities, and give sub-pixel edges.

    Args:
        vessels: All vessels. If left out, they are all that `av`, or `artery` and `vein`, show.
        av: An RGB picture: arteries red, veins blue, crossings green, other vessels white.
        artery: With `vein`, in place of `av`. A crossing belongs to both.
        vein: See `artery`.
        disc: The optic disc, which the zones and AVR need.
        fov: The field of view. Without it or the photograph, the whole frame stands for it, and
            densities are None unless the vessels fill the frame.
        photograph: The photograph, in which widths are then measured as `Measurer` does, and the
            field of view is found. If left out, widths are those of the masks.
        pixel_size_um: Microns of retina per pixel.
        disc_diameter_um: A disc size to assume, for microns without a pixel size.

    Example:
        >>> vessel = np.zeros((200, 200), bool)
        >>> vessel[97:103, 20:180] = True  # 6 pixels wide, and straight
        >>> row = measure_masks(vessel, pixel_size_um=20)
        >>> round(row["vessel_calibre_um"]), round(row["vessel_arc_chord"], 2)
        (120, 1.0)
    """
    scale = Scale(option=pixel_size_um, disc_diameter_um=disc_diameter_um)
    if (artery is None) != (vein is None) or (av is not None and artery is not None):
        raise UsageError("give either av, or both artery and vein")
    given = {"vessel": vessels, "artery": artery, "vein": vein, "disc": disc, "fov": fov}
    maps = {kind: soft_map(mask, kind) for kind, mask in given.items() if mask is not None}
    if av is not None:
        maps = av_maps(_pixels(av, "av")) | maps
        if "artery" not in maps:
            raise InputError(f"{_name(av, 'av')}: is grey; arteries must be red and veins blue")
    frame = None if photograph is None else frame_for(photograph, maps.get("fov"))
    return measure_maps(maps, scale, frame)


def frame_for(photograph: Picture, fov: np.ndarray | None, name: str | None = None) -> Frame:
    """Return a photograph's frame, with a soft map as its field of view unless that is its own."""
    if fov is None:
        return read_frame(photograph, name=name)
    with suppress(InputError):
        frame = read_frame(photograph, name=name)
        if np.array_equal(frame.restore_field(0.5), fov > 127):
            return frame
    return read_frame(photograph, fov > 127, name=name)


def read_av(source: MaskLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the arteries, veins and unclassified vessels of an `av` picture, each bool (h, w).

    Crossings, which are green or magenta, are true in both of the first two.

    Example:
        >>> red_blue_green = np.uint8([[[255, 0, 0], [0, 0, 255], [0, 255, 0]] * 2])
        >>> artery, vein, _ = read_av(red_blue_green)
        >>> artery[0, :3].tolist(), vein[0, :3].tolist()
        ([True, False, True], [False, True, True])
    """
    return _classes(_pixels(source, "av"))


def av_maps(pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Split uint8 (h, w, channels) into soft maps by kind. Grey gives only all vessels."""
    sample = pixels[::8, ::8] / max(int(pixels.max()), 1)
    if ((sample > 0.2) & (sample < 0.7)).any(axis=2).mean() > _MOST_GREY:
        raise InputError("this is a photograph, not a mask; use `jaxvessel segment --measure`")
    artery, vein, other = _classes(pixels)
    masks = {"vessel": artery | vein | other}
    if artery.any() or vein.any() or (pixels.shape[2] == 3 and not other.any()):
        masks |= {"artery": artery, "vein": vein}
    return {kind: _as_soft(mask) for kind, mask in masks.items()}


def soft_map(mask: MaskLike, name: str) -> np.ndarray:
    """Read a mask, or probabilities, as a soft map: uint8 (h, w), above 127 inside."""
    if isinstance(mask, bytes | str | os.PathLike):
        return _as_soft(read_mask(mask, name=_name(mask, name)))
    array = np.asarray(mask)
    if array.ndim == 3 and array.shape[2] in (1, 3, 4):
        array = array[..., :3].max(axis=2)
    if array.ndim != 2 or not array.size or array.dtype.kind not in "buif":
        raise InputError(
            f"{name}: expected a (height, width) mask, not {array.dtype} {array.shape}"
        )
    if array.dtype == bool:
        return _as_soft(array)
    if not 0 <= array.min() <= (brightest := array.max()) < np.inf:
        raise InputError(f"{name}: holds negative or non-finite values")
    if array.dtype.kind == "f" and brightest <= 1:
        return np.ascontiguousarray(np.rint(array * np.float32(255)), np.uint8)
    return _as_soft(array > brightest / 2)


def measure_maps(maps: dict[str, np.ndarray], scale: Scale, frame: Frame | None = None) -> Row:
    """Measure soft maps named "vessel", "artery", "vein", "disc" and "fov", and any photograph."""
    if not maps.keys() & {"vessel", "artery"}:
        raise UsageError("give a mask of the vessels, or of the arteries and veins")
    if len({soft.shape for soft in maps.values()}) > 1:
        sizes = ", ".join(f"{kind} {m.shape[1]}x{m.shape[0]}" for kind, m in maps.items())
        raise InputError(f"the masks differ in size: {sizes}")
    if frame and frame.shape != (shape := next(iter(maps.values())).shape):
        sizes = "{1}x{0}, but the photograph is {3}x{2}".format(*shape, *frame.shape)
        raise InputError(f"the masks are {sizes}")
    if "vessel" not in maps:
        maps = maps | {"vessel": np.maximum(maps["artery"], maps["vein"])}
    fov = maps["fov"] > 127 if "fov" in maps else np.ones(maps["vessel"].shape, bool)
    if not fov.any():
        raise InputError("the field of view mask is empty")
    field_px = float(field_diameter_px(fov))
    if field_px < _SMALLEST_FIELD * max(fov.shape):
        raise InputError(f"the field of view is only {field_px:.0f} px wide; is that the disc?")
    soft = {kind: maps[kind] * fov for kind in KINDS if kind in maps}
    masks = {kind: each > 127 for kind, each in soft.items()}
    for kind, mask in masks.items():
        if (share := np.count_nonzero(mask) / np.count_nonzero(fov)) > _DENSEST:
            raise InputError(
                f"the {kind} mask covers {share:.0%} of the field; expected vessels on black"
            )
    if frame:
        pictures: dict[str, np.ndarray] = {"masks": maps["vessel"] > 127}
        if "artery" in maps:
            artery, vein = ((maps[kind] > 127).view(np.uint8) for kind in ("artery", "vein"))
            pictures["av"] = artery * ARTERY | vein * VEIN
        if "disc" in maps:
            pictures["disc"] = maps["disc"] > 127
        runs = {folder: as_runs(picture) for folder, picture in pictures.items()}
        no_disc = "not found" if "disc" in maps else "mask not given"
        return measure_retina(read_retina(frame, runs, no_disc), scale)[0]
    unit = unit_px(field_px)
    graphs = {"vessel": build_graph(soft["vessel"], unit)}
    if "artery" in soft:
        graphs |= class_graphs(soft["artery"], soft["vein"], unit)
    disc = find_disc(maps["disc"], field_px) if "disc" in maps else "mask not given"
    source = "mask" if "fov" in maps else "frame"
    same_grid = np.array([[1.0, 1.0], [0.0, 0.0]])
    widths = {kind: mask_widths(graph) for kind, graph in graphs.items()}
    retina = Retina(masks, graphs, widths, fov, field_px, source, disc, same_grid)
    row = measure_retina(retina, scale)[0]
    return row if "fov" in maps or _fills_frame(masks["vessel"]) else _without_densities(row)


def _fills_frame(vessels: np.ndarray) -> bool:
    """Say whether a bool (h, w) mask reaches into its corners, so that it has no surround."""
    step = max(1, min(vessels.shape) // _HULL_PX)
    sample = vessels[::step, ::step].astype(np.uint8)
    points = cv2.findNonZero(sample)
    hull_px = 0 if points is None else cv2.contourArea(cv2.convexHull(points))
    return hull_px >= _FULL_FRAME * sample.size


def _without_densities(row: Row) -> Row:
    """Empty a row's densities, in which a photograph's black surround would count as retina."""
    reason = "densities: neither a field-of-view mask nor the photograph was given"
    empty = {name: None for name in row if "_density" in name}
    return row | empty | {"unmeasured": "; ".join(filter(None, [reason, row["unmeasured"]]))}


def _classes(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    half = pixels.max() // 2
    lit = [plane > half for plane in cv2.split(pixels)]
    red, green, blue = lit if len(lit) == 3 else lit * 3
    crossing = (green & ~red & ~blue) | (red & blue & ~green)
    artery, vein = crossing | (red & ~green), crossing | (blue & ~green)
    return artery, vein, green & ~crossing


def _pixels(source: MaskLike, name: str) -> np.ndarray:
    if isinstance(source, bytes | str | os.PathLike):
        return read_image(source, name=_name(source, name)).pixels
    return as_pixels(source, name)


def _name(source: MaskLike, fallback: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else fallback


def _as_soft(mask: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(mask) * np.uint8(255)
