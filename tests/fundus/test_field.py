import cv2
import numpy as np
import pytest
import skimage.data

from jaxvessel import InputError, io
from jaxvessel.fundus.frame import LARGEST_PX, read_frame
from jaxvessel.fundus.index import read_index
from jaxvessel.metrics import confusion

ROWS, COLUMNS = np.indices((520, 640))
DISC = np.hypot(ROWS - 260, COLUMNS - 320) < 240
OVAL = np.hypot((ROWS - 260) / 170, (COLUMNS - 320) / 290) < 1
BOX = (abs(ROWS - 260) < 180) & (abs(COLUMNS - 320) < 250)
RETINA = cv2.resize(skimage.data.retina()[300:1110, 210:1200], (640, 520))


def photograph(field, surround=8, gain=(1, 1, 1)):
    noise = np.random.default_rng(0).normal(0, 1, RETINA.shape)
    lit = np.where(field[..., None], RETINA * gain, surround)
    return np.clip(lit + noise, 0, 255).astype(np.uint8)


def lettered(pixels):
    for text, corner in [("DOE J 1950", (4, 22)), ("OD 45", (520, 510)), ("ID 12345", (8, 440))]:
        cv2.putText(pixels, text, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255, 255, 255), 2)
    return pixels


def pasted(array):
    return np.pad(array, [(30, 400), (500, 10), (0, 0)][: array.ndim])


SHADOW = np.clip(np.hypot(ROWS - 260, COLUMNS - 130) / 120, 0, 1)[..., None] ** 2
CASES = {
    "plain": (photograph(DISC), DISC),
    "dark": (photograph(DISC, 1, (0.1, 0.1, 0.1)), DISC),
    "very red": (photograph(DISC, gain=(1, 0.1, 0)), DISC),
    "grey": (photograph(DISC)[..., 1], DISC),
    "grey surround": (photograph(DISC, 35), DISC),
    "white surround": (photograph(DISC, 255), DISC),
    "cropped": (photograph(DISC)[90:430], DISC[90:430]),
    "quarter": (photograph(DISC)[:300, :350], DISC[:300, :350]),
    "off-centre": (pasted(photograph(DISC, 20)), pasted(DISC)),
    "oval": (photograph(OVAL), OVAL),
    "rectangle": (photograph(BOX), BOX),
    "no border": (RETINA, np.ones_like(DISC)),
    "no border, grey": (RETINA[..., 1], np.ones_like(DISC)),
    "text": (lettered(photograph(DISC)), DISC),
    "shadow": (photograph(DISC, 0, SHADOW), DISC),
}


@pytest.mark.parametrize("case", CASES)
def test_the_field_is_found_without_help(case):
    pixels, truth = CASES[case]
    assert confusion(read_frame(pixels).restore_field(), truth).dice > 0.99


def test_the_field_matches_the_references_of_every_camera(data_dir):
    rows = [r for r in read_index(data_dir / "fundus/index.csv") if r.split == "train" and r.fov]
    # DRISHTI's references were thresholded, not drawn, and leave out its shadows.
    for row in [row for row in rows if row.dataset != "DRISHTI"][::5]:
        found = read_frame(row.image).restore_field()
        assert confusion(found, io.read_mask(row.fov)).dice > 0.97, row.image


@pytest.mark.parametrize("shape", [(2401, 2955), (2400, 3000)])
def test_a_large_photograph_is_reduced_and_maps_return_to_the_same_place(shape):
    pixels = cv2.resize(photograph(DISC), shape[::-1])
    spot = cv2.circle(np.zeros(shape, np.uint8), (2000, 1700), 60, 1, -1).astype(bool)
    for picture in (pixels, cv2.imencode(".jpg", pixels[..., ::-1])[1].tobytes()):
        frame = read_frame(picture)
        assert max(frame.inside.shape) == LARGEST_PX
        assert confusion(frame.restore_mask(frame.take(spot)), spot).dice > 0.995


def test_a_supplied_mask_is_kept_exactly():
    frame = read_frame(photograph(DISC), OVAL.astype(np.uint8))
    np.testing.assert_array_equal(frame.restore_field(), OVAL)
    np.testing.assert_array_equal(frame.restore_mask(np.ones(frame.inside.shape)), OVAL)


@pytest.mark.parametrize(
    ("pixels", "fov", "cause"),
    [
        (np.zeros((99, 99, 3), np.uint8), None, "no retina"),
        (np.full((99, 99, 3), 255, np.uint8), None, "no retina"),
        (np.full((99, 99), 128, np.uint8), None, "no retina"),
        (RETINA[:5], None, "640x5 pixels is too small"),
        (RETINA, DISC[1:], "mask is 640x519, but the photograph is 640x520"),
        (RETINA, ~np.ones_like(DISC), "mask is empty"),
    ],
    ids=["black", "white", "grey", "sliver", "mask size", "empty mask"],
)
def test_unusable_input_is_named_with_its_cause(pixels, fov, cause):
    with pytest.raises(InputError, match=f"left eye.*{cause}"):
        read_frame(pixels, fov, name="left eye")
