"""Agreement between two tracings of the choroid, and between volumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxvessel.choroid.curves import Boundaries
from jaxvessel.errors import InputError


@dataclass(frozen=True)
class VolumeAgreement:
    """The algorithm (P) against the mean (M) of two tracings; `_ref` is one against the other.

    Arrays have a value for each data set. Relative measures are fractions, not percentages.

    Example:
        >>> found = volume_agreement([11.0], manual1=[9.0], manual2=[11.0])
        >>> found.mavd, found.mravd, found.qmavd
        (1.0, 0.1, 0.5)
    """

    avd: np.ndarray  # |P - M|
    ravd: np.ndarray  # avd / M
    mavd: float  # The mean of avd
    mravd: float  # mavd / the mean of M, which is not the mean of ravd
    qavd: np.ndarray  # avd / avd_ref; NaN where that is 0
    qmavd: float  # mavd / mavd_ref; NaN if that is 0
    avd_ref: np.ndarray
    ravd_ref: np.ndarray
    mavd_ref: float
    mravd_ref: float


def volume_agreement(
    auto: Sequence[float], manual1: Sequence[float], manual2: Sequence[float] | None = None
) -> VolumeAgreement:
    """Compare volumes, one for each data set. Without `manual2`, what needs it is NaN.

    >>> volume_agreement([3.0, 5.0], [3.5, 4.5]).mavd
    0.5
    """
    given = [np.asarray(v, float) for v in (auto, manual1, manual1 if manual2 is None else manual2)]
    if len({v.shape for v in given}) > 1 or given[0].ndim != 1 or not given[0].size:
        shapes = ", ".join(str(v.shape) for v in given)
        raise InputError(
            f"expected sequences of volumes of one length, but their shapes are {shapes}"
        )
    if not all(np.isfinite(v).all() and v.min() >= 0 for v in given):
        raise InputError("a volume is missing or negative")
    p, m1, m2 = given
    m = (m1 + m2) / 2
    avd, ref = abs(p - m), abs(m1 - m2) * (np.nan if manual2 is None else 1)
    mavd, mavd_ref = float(avd.mean()), float(ref.mean())
    return VolumeAgreement(
        avd=avd,
        ravd=_ratio(avd, m),
        mavd=mavd,
        mravd=float(_ratio(mavd, m.mean())),
        qavd=_ratio(avd, ref),
        qmavd=float(_ratio(mavd, mavd_ref)),
        avd_ref=ref,
        ravd_ref=_ratio(ref, m),
        mavd_ref=mavd_ref,
        mravd_ref=float(_ratio(mavd_ref, m.mean())),
    )


class BorderAgreement(NamedTuple):
    """A tracing against a reference. A positive difference is deeper than the reference.

    Example:
        >>> reference = Boundaries(np.zeros((1, 3)), np.full((1, 3), 10.0))
        >>> deeper = Boundaries(reference.inner + 5, reference.outer + 5)
        >>> found = border_agreement(deeper, reference)
        >>> found.dice, found.inner_bias
        (0.5, 5.0)
    """

    dice: float  # Over the A-scans that the reference traces; one that was missed counts against it
    coverage: float  # The share of those that both trace. All the rest is over these.
    inner_bias: float
    inner_error: float  # The mean absolute difference
    inner_sd: float
    outer_bias: float
    outer_error: float
    outer_sd: float
    correlation: float  # Of thickness profiles, with the means left in
    pearson: float
    thickness: float
    reference_thickness: float


def border_agreement(
    tracing: Boundaries, reference: Boundaries, axial_um: float = 1
) -> BorderAgreement:
    """Compare curves of one shape, pooling their A-scans. Lengths are in rows times `axial_um`.

    >>> top, bottom = np.zeros((1, 3)), np.full((1, 3), 10.0)
    >>> border_agreement(Boundaries(top, bottom + 2), Boundaries(top, bottom), 4).outer_bias
    8.0
    """
    if tracing.inner.shape != reference.inner.shape:
        raise InputError(
            f"the tracings have shapes {tracing.inner.shape} and {reference.inner.shape}"
        )
    curves = axial_um * np.array(
        [tracing.inner, tracing.outer, reference.inner, reference.outer], float
    )
    traced, both = np.isfinite(curves[2:]).all(0), np.isfinite(curves).all(0)
    if not both.any():
        return BorderAgreement(*[0 if traced.any() else np.nan] * 2, *[np.nan] * 10)
    inner, outer, its_inner, its_outer = curves[:, both]
    a, b = outer - inner, its_outer - its_inner
    overlap = (np.minimum(outer, its_outer) - np.maximum(inner, its_inner)).clip(0).sum()
    values = [
        _ratio(2 * overlap, a.sum() + (curves[3] - curves[2])[traced].sum()),
        both.sum() / traced.sum(),
    ]
    for difference in (inner - its_inner, outer - its_outer):
        values += [difference.mean(), abs(difference).mean(), difference.std()]
    for x, y in (a, b), (a - a.mean(), b - b.mean()):
        values.append(_ratio(x @ y, np.sqrt((x @ x) * (y @ y))))
    return BorderAgreement(*map(float, [*values, a.mean(), b.mean()]))


def _ratio(top: Any, bottom: Any) -> np.ndarray:
    return top / np.where(bottom == 0, np.nan, bottom)
