from functools import partial

import jax
import numpy as np

from jaxvessel.training.camera import degrade
from jaxvessel.training.crops import draw_crop, make_pool

KEYS = jax.random.split(jax.random.key(0), 200)


def crops(pictures, shares, **options):
    draw = partial(draw_crop, side_px=8, zoom=(0.5, 2), **options)
    return np.asarray(jax.jit(jax.vmap(draw, (None, 0)))(make_pool(pictures, shares), KEYS))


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
