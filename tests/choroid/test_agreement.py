import numpy as np
import pytest

from jaxvessel import InputError
from jaxvessel.choroid import Boundaries, border_agreement, volume_agreement

# Table 9.1 of "Choroidal OCT Analytics", in mm³
AUTO, FIRST, SECOND = (2.9947, 2.5853, 8.4426), (3.1664, 2.9174, 9.4024), (3.1399, 2.8335, 8.9669)


def test_the_published_volumes():
    found = volume_agreement(AUTO, FIRST, SECOND)
    assert found.avd == pytest.approx([0.15845, 0.29015, 0.74205])
    assert found.ravd == pytest.approx([0.05025134, 0.10090595, 0.08079241])
    assert found.qavd == pytest.approx([5.979245, 3.458284, 1.703904])
    assert (found.mavd, found.mavd_ref) == pytest.approx((0.396883, 0.181967), abs=1e-6)
    assert (found.mravd, found.mravd_ref) == pytest.approx((0.07826401, 0.03588319))
    assert round(found.qmavd, 4) == 2.1811


def test_quotients_need_two_tracings_that_differ():
    for found in volume_agreement(AUTO, FIRST, FIRST), volume_agreement(AUTO, FIRST):
        assert np.isnan([*found.qavd, found.qmavd]).all()
        assert found.avd[0] == pytest.approx(0.1717)


@pytest.mark.parametrize("auto", [AUTO[:2], (1, np.nan, 2), (1, -1, 2), (1, None, 2)])
def test_bad_volumes_are_refused(auto):
    with pytest.raises(InputError):
        volume_agreement(auto, FIRST, SECOND)


def test_borders_with_known_differences():
    thickness = np.array([[10.0, 20, 30, 40]])
    reference = Boundaries(0 * thickness, thickness)
    tracing = Boundaries(0 * thickness + 1, thickness + np.array([2, -2, 0, np.nan]))
    found = border_agreement(tracing, reference, 4)
    assert (found.inner_bias, found.inner_sd, found.coverage) == (4, 0, 0.75)
    assert (found.outer_bias, found.outer_error) == pytest.approx((0, 16 / 3))
    assert found.dice == pytest.approx(2 * 55 / (57 + 100))
    assert found.pearson == pytest.approx(np.corrcoef([11, 17, 29], [10, 20, 30])[0, 1])
    assert found.correlation == pytest.approx(1320 / np.sqrt(1251 * 1400))
    assert border_agreement(Boundaries(thickness, np.nan * thickness), reference).dice == 0


def test_curves_survive_masks_and_tables_and_give_the_masks_dice():
    rng = np.random.default_rng(0)
    a, b = (
        Boundaries(*np.sort(rng.permuted(np.indices((40, 2, 30))[0], axis=0)[:2], 0) - 0.5)
        for _ in "ab"
    )
    a.outer[0, 3] = a.inner[0, 3] = np.nan
    masks = [np.array([c.mask(i, 40) for i in range(2)]) for c in (a, b)]
    for copy in Boundaries.from_masks(masks[0]), Boundaries.from_csv(a.to_csv(), "a", (2, 30)):
        np.testing.assert_array_equal([copy.inner, copy.outer], [a.inner, a.outer])
    dice = 2 * (masks[0] & masks[1]).sum() / (masks[0].sum() + masks[1].sum())
    assert border_agreement(a, b).dice == pytest.approx(dice)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("9,1,2", "column from 0 to 8"),
        ("1,1,2\n1,1,3", "twice"),
        ("1,5,2", "above"),
        ("1,x,2", "not a number"),
    ],
)
def test_a_bad_tracing_names_its_line(rows, cause):
    with pytest.raises(InputError, match=rf"t.csv, line \d.*{cause}"):
        Boundaries.from_csv(f"column,inner_row,outer_row\n{rows}".encode(), "t.csv", (1, 9))
