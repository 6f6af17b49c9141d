import h5py
import numpy as np
import pytest

from jaxvessel import InputError
from jaxvessel.em import metrics, plots, score


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("fragments", (0.1845286, 1.6477441, 0.365974, 0.00107932, 0.03725465)),
        ("gala_seg1", (0.3648819, 0.3045386, 0.112131, 0.01362611, 0.00333001)),
        ("gala_seg4", (0.3950471, 0.2341758, 0.123801, 0.01645103, 0.00269776)),
    ],
)
def test_scores_of_galas_own_results(data_dir, key, expected):
    with h5py.File(data_dir / "em/fibsem_gala/test.h5") as file:
        scores = score(file[key][...], file["neurons"][...])
    assert scores[1:] == pytest.approx(expected, abs=1e-6)


def test_a_merge_and_a_split_cost_one_bit_on_their_own_side():
    one, two = np.array([7, 7, 7, 7]), np.array([1, 1, 2, 2])
    assert score(one, two) == pytest.approx((1, 1, 0, 0.5, 8 / 12, 0))
    assert score(two, one) == pytest.approx((1, 0, 1, 0.5, 0, 8 / 12))
    assert score(two, 5 - two) == (0,) * 6


def test_zero_is_left_out_of_the_truth_but_is_a_segment():
    assert score(np.array([1, 1, 2]), np.array([3, 3, 0])).vi == 0
    assert score(np.array([0, 0]), np.array([1, 2])).vi_merge == 1


def test_ids_that_floats_cannot_tell_apart():
    segments = np.array([2**64 - 1, 2**64 - 2], np.uint64)
    assert score(segments, np.array([1, 1])).vi_split == 1


@pytest.mark.parametrize(
    ("segments", "truth", "cause"),
    [([1, 2], [0, 0], "unlabelled"), ([1, 2], [1], "shape"), ([0.5], [1], "integers")],
)
def test_what_cannot_be_scored(segments, truth, cause):
    with pytest.raises(InputError, match=cause):
        score(np.array(segments), np.array(truth))


def test_tables_relabel_as_voxels_do():
    rng = np.random.default_rng(0)
    fragments, truth = rng.integers(0, 9, 500) * 3, rng.integers(0, 4, 500)
    ids, labels = np.arange(3, 27, 3, dtype=np.uint64), rng.integers(1, 4, 8)
    table = metrics.relabel_overlaps(metrics.overlaps(fragments, truth), ids, labels)
    expected = score(np.append(0, labels)[fragments // 3], truth)
    assert metrics.score_overlaps(table) == pytest.approx(expected)


def test_the_overlay_marks_the_lesser_part_of_each_error():
    truth = np.array([[1, 1, 1, 2, 3, 3, 3, 0]])
    merged, split = plots.error_masks(np.array([[5, 5, 5, 5, 6, 6, 7, 7]]), truth)
    assert (np.flatnonzero(merged).tolist(), np.flatnonzero(split).tolist()) == ([3], [6])
