"""Turns index rows into training pictures, framed exactly as they will be in use."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from jaxvessel import io
from jaxvessel.errors import InputError
from jaxvessel.fundus.frame import Frame, read_frame, resize
from jaxvessel.fundus.index import Row
from jaxvessel.fundus.labels import check_not_inverted, read_fov
from jaxvessel.fundus.models import target_of
from jaxvessel.fundus.segment import Segmenter

# The planes of an example, all uint8. `SCORED` is 255 where the labels count.
RGB, INSIDE, SCORED, LABELS = slice(0, 3), 3, 4, slice(5, None)

# Public-domain and CC0 pictures that come with scikit-image.
_OTHER_THINGS = [
    *("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel"),
    *("immunohistochemistry", "rocket", "text"),
]


def read_example(row: Row, target: str, classes: int, diameter_px: tuple[int, int]) -> np.ndarray:
    """Return a row as uint8 (h, w, 5 + classes). Nothing is scored in a row without labels."""
    frame = read_frame(row.image).at_size(diameter_px)

    def checked(path: Path, array: np.ndarray) -> np.ndarray:
        if array.shape[:2] != frame.shape:
            sizes = "{1}x{0}, but its photograph is {3}x{2}".format(*array.shape[:2], *frame.shape)
            raise InputError(f"{path}: the picture is {sizes}")
        return array

    path = getattr(row, target)
    scored = np.full(frame.shape, path is not None)
    if row.fov:
        scored &= checked(row.fov, read_fov(row.fov))
    field = scored & frame.restore_field()
    if path is None:
        labels = classes * [np.zeros(frame.shape, bool)]
    elif target == "av":
        colours = checked(path, io.read_image(path).pixels)
        if colours.shape[-1] != 3:
            raise InputError(f"{path}: is grey, but arteries must be red and veins blue")
        red, green, blue = np.moveaxis(colours > 127, -1, 0)
        check_not_inverted(path, red & green & blue, field)
        labels = [red | green, blue | green]  # a crossing is both
        scored &= ~(red & blue)  # white is uncertain
    else:
        labels = [checked(path, io.read_mask(path))]
        check_not_inverted(path, labels[0], field)
        if row.dataset == "IOSTAR" and target == "vessels" and row.disc:
            disc = checked(row.disc, io.read_mask(row.disc))
            check_not_inverted(row.disc, disc, field)
            scored &= ~disc  # left unlabelled in this set
    maps = [frame.inside, *(frame.take(plane) for plane in (scored, *labels))]
    return np.dstack([frame.pixels, np.round(255.0 * np.dstack(maps)).astype(np.uint8)])


def taught_example(example: np.ndarray, teacher: Segmenter, teacher_share: float) -> np.ndarray:
    """Return an example whose labels are mixed with a teacher's output for the whole photograph.

    The teacher has `teacher_share` where there are labels, and the only say elsewhere in the field.
    """
    look = partial(_look, example, teacher)
    taught = 255 * (_agreed_classes(look) if target_of(teacher.model) == "av" else look((), 1))
    own = np.float32((1 - teacher_share) / 255) * example[..., [SCORED]]
    example = example.copy()
    example[..., LABELS] = np.round(taught + own * (example[..., LABELS] - taught))
    example[..., SCORED] = 255
    return example


def _look(
    example: np.ndarray, teacher: Segmenter, mirror: tuple[int, ...], zoom: float
) -> np.ndarray:
    """Return a teacher's (h, w, classes) for an example that it sees mirrored along these axes."""
    seen = np.flip(example, mirror)
    pixels, inside = np.ascontiguousarray(seen[..., RGB]), seen[..., INSIDE] > 0
    shape = (inside.shape[0], inside.shape[1])
    frame = Frame("example", pixels, inside, (0, 0, *shape), shape)
    return np.flip(teacher.probabilities(frame, zoom), mirror)


def _agreed_classes(look: Callable[[tuple[int, ...], float], np.ndarray]) -> np.ndarray:
    """Return the arteries and veins (h, w, 2) on which mirrored and reduced views agree.

    A single view mistakes a vessel's class now and then, and each mistakes others. Their vote is
    sharpened, so that a student learns to give every view one answer. Edges come from the
    full-size views alone.
    """
    full_size = look((), 1) + look((1,), 1)
    votes = (full_size + look((0,), 0.8) + look((0, 1), 2 / 3) + 1e-3) ** 2
    vessel = (full_size[..., :1] + full_size[..., 1:]) / 2  # up to 2, where they cross
    return np.asarray(np.minimum(vessel * votes / (votes[..., :1] + votes[..., 1:]), 1))


def no_retina_examples(classes: int, diameter_px: tuple[int, int]) -> list[np.ndarray]:
    """Return examples of other things, and of noise, which teach a network to find nothing."""
    import skimage.data

    random = np.random.default_rng(0)
    pictures = [getattr(skimage.data, name)() for name in _OTHER_THINGS]
    pictures += [random.integers(0, 256, (side, side, 3), np.uint8) for side in (200, 600)]
    examples = []
    for picture, side in zip(pictures, np.linspace(*diameter_px, len(pictures)), strict=True):
        example = np.zeros((int(side), int(side), 5 + classes), np.uint8)
        example[..., RGB] = resize(np.atleast_3d(picture), example.shape)
        example[..., [INSIDE, SCORED]] = 255
        examples.append(example)
    return examples
