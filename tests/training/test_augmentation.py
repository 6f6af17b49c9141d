import tempfile
from functools import partial
from pathlib import Path

import cv2
import jax
import numpy as np
import pytest
import skimage.data

from jaxvessel.training.camera import degrade, impair
from jaxvessel.training.crops import draw_crop, make_pool, pictures_of, release_pages
from jaxvessel.training.jpeg import compress

KEYS = jax.random.split(jax.random.key(0), 200)


def crops(pictures, shares, **options):
    draw = partial(draw_crop, side_px=8, zoom=(0.5, 2), **options)
    pool = make_pool(zip(pictures, shares, strict=True), Path(tempfile.gettempdir()))
    return np.asarray(jax.jit(jax.vmap(draw, (None, 0)))(pool, KEYS))


def test_exact_crops_are_the_eight_mirrorings_of_whole_pixels():
    ramp = 1 + np.moveaxis(np.indices((200, 150)), 0, -1).astype(np.uint8)
    drawn = crops([ramp], [1], exact_share=1)
    drawn = drawn[drawn.all((1, 2, 3))]
    np.testing.assert_array_equal(drawn, drawn.round())
    steps = {(*(crop[1, 0] - crop[0, 0]), *(crop[0, 1] - crop[0, 0])) for crop in drawn}
    assert len(steps) == 8
    assert all(np.abs(step).sum() == 2 for step in steps)


def test_pictures_are_drawn_by_their_shares_and_never_mixed():
    first, second = np.zeros((9, 30, 2), np.uint8), np.zeros((20, 7, 2), np.uint8)
    first[..., 0], second[..., 1] = 255, 255
    seen = crops([first, second], [3, 1], exact_share=0).any((1, 2))
    assert (seen.sum(1) == 1).all()
    assert 0.65 < seen[:, 0].mean() < 0.85


def test_degrading_keeps_vessels_in_place_and_strength_zero_changes_nothing():
    image = np.tile(np.float32([170, 90, 40]), (32, 32, 1))
    image[:, 12:16] *= 0.5
    change = jax.jit(jax.vmap(degrade, (None, 0, None)))
    np.testing.assert_array_equal(change(image, KEYS, 0.0), np.tile(image, (200, 1, 1, 1)))

    changed = np.asarray(change(image, KEYS, 1.0))
    assert changed.min() >= 0 and changed.max() <= 255
    darkest = changed[..., 1].mean(1)[:, 8:20].argmin(1) + 8
    assert ((darkest >= 12) & (darkest < 16)).mean() > 0.97
    assert 0.03 < (np.ptp(changed, axis=-1).max((1, 2)) <= 1).mean() < 0.25  # some are grey
    assert 0.02 < (np.median(changed[:, :, 13, 1], 1) < 2).mean() < 0.15  # or have lost its green


@pytest.mark.parametrize("quality", [20, 75])
def test_compression_agrees_with_a_real_jpeg(quality):
    picture = skimage.data.retina()[600:672, 300:372]
    file = cv2.imencode(".jpg", picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    real = cv2.imdecode(file, cv2.IMREAD_COLOR)[..., ::-1].astype(float)
    ours = jax.jit(compress)(np.moveaxis(picture, -1, 0) / np.float32(255), float(quality))
    difference = abs(255 * np.moveaxis(ours, 0, -1).clip(0, 1) - real).mean()
    assert difference < 0.6 * abs(picture - real).mean()


def test_impairing_spoils_a_picture_but_leaves_its_vessels_in_place():
    image = np.tile(np.float32([170, 90, 40]), (40, 40, 1))
    image[:, 12:16] *= 0.5
    image[24:28] *= 0.5
    changed = np.asarray(jax.jit(jax.vmap(impair, (None, 0)))(image, KEYS))
    assert changed.min() >= 0 and changed.max() <= 255
    assert (abs(changed - image).mean((1, 2, 3)) > 0.3).all()
    green = changed[..., 1].mean(0)
    for profile, centre in (green[:16].mean(0), 13.5), (green[:, 24:].mean(1), 25.5):
        depth = np.maximum(np.median(profile) - profile, 0)
        assert np.average(np.arange(40), weights=depth) == pytest.approx(centre, abs=0.2)


def test_a_pool_keeps_its_pictures_and_is_never_copied(tmp_path):
    random = np.random.default_rng(0)
    pictures = [random.integers(0, 256, (side, 9, 3), np.uint8) for side in (40, 7, 12)]
    pool = make_pool(zip(pictures, [1, 2, 3], strict=True), tmp_path)
    for kept, picture in zip(list(pictures_of(pool)), pictures, strict=True):
        np.testing.assert_array_equal(kept, picture)
    assert not list(tmp_path.iterdir())
    on_cpu = jax.device_put(pool.pixels, jax.devices("cpu")[0])
    assert on_cpu.unsafe_buffer_pointer() == pool.pixels.ctypes.data


def test_releasing_pages_keeps_what_was_written_to_a_private_mapping(tmp_path):
    np.save(tmp_path / "zeros.npy", np.zeros(10**4))
    mapped = np.load(tmp_path / "zeros.npy", mmap_mode="c")
    mapped += 1
    release_pages({"mine": mapped[5:]})
    assert mapped.all()
