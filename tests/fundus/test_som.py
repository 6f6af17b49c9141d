import cv2
import numpy as np
import pytest

from jaxvessel import UsageError, evaluate, load_model, segment_batch
from jaxvessel.fundus.som import fit_map, som_model


def test_shipped_file_holds_the_settings_in_the_code():
    assert load_model("som").checksum == som_model().checksum


def test_map_on_a_histogram_equals_a_map_on_the_pixels():
    pixels = np.random.default_rng(0).gamma(1.5, 20, 5000).clip(0, 255).astype(int)
    weights = np.quantile(pixels, (np.arange(5) + 0.5) / 5)
    for reach in np.geomspace(2.5, 0.5, 30):
        winners = np.abs(pixels[:, None] - weights).argmin(1)
        pull = np.exp(-0.5 * ((winners[:, None] - np.arange(5)) / reach) ** 2)
        weights = pixels @ pull / pull.sum(0)
    counts = np.bincount(pixels, minlength=256).astype(np.float32)
    np.testing.assert_allclose(fit_map(counts, nodes=5, last_reach=0.5), weights, atol=0.1)
    assert np.isfinite(fit_map(counts * 0, nodes=5, last_reach=0.5)).all()


def test_finds_lines_and_not_spots_or_the_rim():
    field, lines, spots = np.zeros((3, 560, 560), np.uint8)
    cv2.circle(field, (280, 280), 270, 1, -1)
    for angle in np.arange(0, 6.2, 0.2):
        ends = [(int(280 + r * np.cos(angle)), int(280 + r * np.sin(angle))) for r in (90, 230)]
        cv2.line(lines, *ends, 1, 3)
    cv2.circle(spots, (280, 280), 3, 1, -1)
    noise = np.random.default_rng(0).normal(0, 1, field.shape)
    photo = ((120 - 25 * (lines | spots) + noise) * field).astype(np.uint8)
    (result,) = segment_batch([photo], "som")
    assert result.mask[lines > 0].mean() > 0.95
    elsewhere = cv2.dilate(lines, np.ones((9, 9), np.uint8)) == 0
    assert result.mask[elsewhere].mean() < 0.01 and not result.mask[spots > 0].any()
    np.testing.assert_array_equal(result.mask, result.probability >= 0.5)


def test_unknown_rule():
    with pytest.raises(UsageError, match="median or mean"):
        segment_batch([], som_model("mode"))


def test_accuracy(data_dir):
    scores = evaluate(data_dir / "fundus/index.csv", "som", datasets=["DRIVE", "STARE"])
    for dataset, dice in ("DRIVE", 0.70), ("STARE", 0.65):
        assert scores.score(dataset)["balanced_accuracy"] >= 0.88
        assert scores.score(dataset)["dice"] >= dice
