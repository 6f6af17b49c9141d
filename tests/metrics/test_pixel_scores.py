import math

import cv2
import numpy as np
import pytest
from skimage.morphology import skeletonize
from sklearn import metrics as sk

from jaxvessel.metrics import Centrelines, Confusion, centrelines, confusion, pool, ranking
from jaxvessel_kernels.zhang_suen import skeleton_pixels


def case(seed, levels=None):
    rng = np.random.default_rng(seed)
    truth, inside = rng.random((2, 30, 40)) < [[[0.2]], [[0.8]]]
    probability = (0.7 * rng.random(truth.shape) + 0.3 * truth).astype(np.float32)
    return np.round(probability * levels) / levels if levels else probability, truth, inside


@pytest.mark.parametrize("levels", [None, 1, 7, 255])
@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_scikit_learn(seed, levels):
    probability, truth, inside = case(seed, levels)
    y, p = truth[inside], probability[inside]
    ranked = ranking(probability, truth, inside)
    assert ranked.roc_auc == pytest.approx(sk.roc_auc_score(y, p), abs=1e-12)
    assert ranked.pr_auc == pytest.approx(sk.average_precision_score(y, p.astype(float)), abs=1e-12)
    counts = confusion(probability >= 4 / 7, truth, inside)
    assert ranked.at(4 / 7) == counts
    marked = p >= 4 / 7
    assert counts.dice == pytest.approx(sk.f1_score(y, marked))
    assert counts.accuracy == pytest.approx(sk.accuracy_score(y, marked))
    assert counts.sensitivity == pytest.approx(sk.recall_score(y, marked))
    assert counts.specificity == pytest.approx(sk.recall_score(~y, ~marked))
    assert counts.balanced_accuracy == pytest.approx(sk.balanced_accuracy_score(y, marked))
    assert counts.kappa == pytest.approx(sk.cohen_kappa_score(y, marked))


def test_pooling_equals_scoring_one_big_image():
    cases = [case(seed, 50) for seed in range(3)]
    whole = ranking(*map(np.concatenate, zip(*cases, strict=True)))
    pooled = pool(ranking(*each) for each in cases)
    assert (pooled.roc_auc, pooled.pr_auc) == (whole.roc_auc, whole.pr_auc)
    assert sum((confusion(p >= 0.5, t, i) for p, t, i in cases), Confusion()) == whole.at(0.5)


def test_a_large_pool_stays_small_and_keeps_its_scores():
    rng = np.random.default_rng(0)
    truth = rng.random((8, 400, 500)) < 0.1
    probability = 1 / (1 + np.exp(rng.normal(5 - 8 * truth, 3)))
    whole, pooled = ranking(probability, truth), pool(map(ranking, probability, truth))
    assert len(pooled.negatives.values) < len(whole.negatives.values) / 2
    assert (pooled.roc_auc, pooled.pr_auc) == pytest.approx((whole.roc_auc, whole.pr_auc), abs=2e-5)
    assert pooled.at(0.5) == whole.at(0.5)
    assert pooled.at(best := pooled.best_threshold()) == whole.at(best)


@pytest.mark.parametrize("share", [0, 0.2, 0.5, 0.7, 0.9, 1])
def test_skeletons_equal_those_of_scikit_image(share):
    noise = np.random.default_rng(0).random((300, 200))
    for mask in noise < share, (cv2.blur(noise, (9, 9)) - 0.5) * 10 + 0.5 < share, share > noise.T:
        np.testing.assert_array_equal(skeleton_pixels(mask), skeletonize(mask.copy()).nonzero())


@pytest.mark.parametrize("score", ["dice", "accuracy"])
def test_best_threshold_beats_every_other(score):
    probability, truth, _ = case(0, 50)
    ranked = ranking(probability, truth)
    best = max(getattr(confusion(probability >= t, truth), score) for t in np.unique(probability))
    assert getattr(ranked.at(ranked.best_threshold(score)), score) == best


def test_kappa_does_not_overflow_on_billions_of_pixels():
    assert Confusion(4 * 10**10, 10**10, 10**10, 4 * 10**10).kappa == pytest.approx(0.6)


def test_undefined_scores_are_nan():
    nothing = np.zeros((4, 4), bool)
    ranked = ranking(np.zeros((4, 4)), nothing)
    undefined = [ranked.roc_auc, ranked.pr_auc, ranked.best_threshold(), ranked.at(0.5).dice]
    assert all(map(math.isnan, [*undefined, centrelines(nothing, nothing).cl_dice]))


def test_cl_dice_ignores_width_and_sees_a_missing_vessel():
    truth, mask = np.zeros((2, 30, 50), bool)
    truth[5] = truth[20] = True
    assert centrelines(mask, truth).cl_dice == 0
    mask[4:7] = True
    middle = np.zeros_like(truth)
    middle[:, 5:45] = True
    counts = centrelines(mask, truth, middle)
    assert counts == Centrelines(40, 40, 80, 40)
    assert (counts + counts).cl_dice == pytest.approx(2 / 3)


def test_wrong_arguments_are_refused():
    probability, truth, _ = case(0)
    with pytest.raises(ValueError, match="bool mask"):
        confusion(probability, truth)
    with pytest.raises(ValueError, match="bool mask"):
        ranking(probability, truth[:1])
    probability[3, 3] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        ranking(probability, truth)
