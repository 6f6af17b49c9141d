"""Fits a blurred dark band with a bright central reflex to cross-sections of vessels.

At a distance x from the centreline, with u = x - centre, the brightness is

    level + slope * x - area * (band(u) - reflex * stripe(u))

`band` is a box of unit area and the vessel's width, and `stripe` a Gaussian of the same height and
whose standard deviation is 0.13 of that width. Both are blurred by a Gaussian of variance `edge`.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from jaxvessel_kernels.cross_sections import OFFSETS, SAMPLES
from jaxvessel_kernels.jit import at, inlined

# A blurred band shows little more than its area and width^2 / 12 + edge, so with these parameters
# the fit is nearly linear even for the thinnest vessel.
PARAMETERS = 7
LEVEL, SLOPE, AREA, CENTRE, EDGE, REFLEX, SQUARED_WIDTH = range(PARAMETERS)
_F: Any = np.float32
_RESIDUAL = PARAMETERS  # its row follows those of the derivatives
# The scratch arrays are flat, with these strides, so that their loops are unrolled and vectorised.
_SIZE, _ROW = PARAMETERS + 1, SAMPLES + 1
_STRIPE = _F(0.13)
# The retina's texture is smooth, so much of one sample's error is that of the one before.
_CORRELATION = _F(0.65)
_CAUTION = 3.5  # errors are larger than the residuals show, since the fit absorbs the smooth ones
_LEAST_NOISE = 1e-6


@inlined
def _bell(z: float) -> float:
    """exp(-z^2 / 2) to 1e-4, in operations that the compiler can vectorise."""
    t = min(z * z, _F(50)) * _F(1 / 32)
    value = _F(1) / (_F(1) + t * (_F(1) + t * (_F(1 / 2) + t * (_F(1 / 6) + t * _F(1 / 24)))))
    value *= value
    value *= value
    value *= value
    return value * value


@inlined
def _half_erf(z: float, bell: float) -> float:
    """The normal distribution from 0 to z, by Abramowitz and Stegun's 26.2.16."""
    t = _F(1) / (_F(1) + _F(0.33267) * abs(z))
    tail = bell * t * (_F(0.1740121) + t * (_F(-0.0479399) + t * _F(0.3739278)))
    return _F(0.5) - tail if z > 0 else tail - _F(0.5)


@inlined
def _derivatives(section: np.ndarray, spacing: float, fit: np.ndarray, out: np.ndarray) -> None:
    """Fill rows of `out`, from column 1, with the derivative by each parameter and the residual."""
    level, slope, area = _F(fit[LEVEL]), _F(fit[SLOPE]), _F(fit[AREA])
    centre, edge, reflex = _F(fit[CENTRE]), _F(fit[EDGE]), _F(fit[REFLEX])
    width, per_blur = math.sqrt(_F(fit[SQUARED_WIDTH])), _F(1) / math.sqrt(edge)
    per_spread = _F(1) / math.sqrt(edge + _STRIPE * _STRIPE * width * width)
    per_width, peak, half = _F(1) / width, _F(0.39894228) * per_blur / width, _F(0.5)
    for j in range(SAMPLES):
        x = OFFSETS[j] * spacing
        u = x - centre
        a, b, z = (u + half * width) * per_blur, (u - half * width) * per_blur, u * per_spread
        bell_a, bell_b, stripe = _bell(a), _bell(b), _bell(z) * _STRIPE * per_spread
        band = (_half_erf(a, bell_a) - _half_erf(b, bell_b)) * per_width
        shape = band - reflex * stripe
        spreading = reflex * stripe * (z * z - _F(1)) * half * per_spread * per_spread
        widening = (half * peak * (bell_a + bell_b) - band * per_width) * half * per_width
        out[at(LEVEL * _ROW + j + 1)] = _F(1)
        out[at(SLOPE * _ROW + j + 1)] = x
        out[at(AREA * _ROW + j + 1)] = -shape
        out[at(CENTRE * _ROW + j + 1)] = area * (
            peak * (bell_a - bell_b) + reflex * stripe * z * per_spread
        )
        out[at(SQUARED_WIDTH * _ROW + j + 1)] = area * (spreading * _STRIPE * _STRIPE - widening)
        out[at(EDGE * _ROW + j + 1)] = area * (
            spreading + half * peak * per_blur * (a * bell_a - b * bell_b)
        )
        out[at(REFLEX * _ROW + j + 1)] = area * stripe
        out[at(_RESIDUAL * _ROW + j + 1)] = section[j] - (level + slope * x - area * shape)


@inlined
def _factor(system: np.ndarray, inverse: np.ndarray) -> None:
    """Take a lower triangle, with the right side as its last row, to L D. `inverse` is 1 / D."""
    for p in range(PARAMETERS):
        inverse[p] = 1 / system[at(p * _SIZE + p)]
        for q in range(p + 1, PARAMETERS + 1):
            factor = system[at(q * _SIZE + p)] * inverse[p]
            for r in range(q, PARAMETERS + 1):
                system[at(r * _SIZE + q)] -= factor * system[at(r * _SIZE + p)]


@inlined
def _substitute(system: np.ndarray, inverse: np.ndarray, last: int, out: np.ndarray) -> None:
    """Solve a factored system for the unknowns up to `last`, given the later ones in `out`."""
    for p in range(last, -1, -1):
        rest = system[at(_RESIDUAL * _SIZE + p)]
        for q in range(p + 1, PARAMETERS):
            rest -= system[at(q * _SIZE + p)] * out[q]
        out[p] = rest * inverse[p]


@njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz", "arcp"})
def step(
    sections: np.ndarray,
    weights: np.ndarray,
    spacings: np.ndarray,
    fits: np.ndarray,
    priors: np.ndarray,
    precisions: np.ndarray,
    least_width: float,
) -> np.ndarray:
    """Move each fit, in place, by one Gauss-Newton step towards its most probable value.

    Args:
        sections: float32 (n, SAMPLES), with the background near 1.
        weights: float32 (n, SAMPLES), inverse to each sample's noise. The first must be 0.
        spacings: (n,), the pixels between samples.
        fits: (n, PARAMETERS).
        priors: (n, PARAMETERS), the means of independent normal priors.
        precisions: (n, PARAMETERS), one over their variances.
        least_width: No vessel is made thinner than this.

    Returns:
        (n, 4): the variance of `EDGE`, its covariance with `REFLEX`, and the variances of `REFLEX`
        and of `SQUARED_WIDTH`.
    """
    spread = np.empty((len(fits), 4))
    raw, rows = np.zeros(_SIZE * _ROW, _F), np.empty(_SIZE * SAMPLES, _F)
    system, inverse, move = np.empty(_SIZE * _SIZE), np.empty(PARAMETERS), np.empty(PARAMETERS)
    for k in range(len(fits)):
        _derivatives(sections[k], _F(spacings[k]), fits[k], raw)
        for p in range(PARAMETERS + 1):
            for j in range(SAMPLES):
                here, before = raw[at(p * _ROW + j + 1)], raw[at(p * _ROW + j)]
                rows[at(p * SAMPLES + j)] = weights[k, j] * (here - _CORRELATION * before)
            for q in range(p + 1):
                total = _F(0)
                for j in range(SAMPLES):
                    total += rows[at(p * SAMPLES + j)] * rows[at(q * SAMPLES + j)]
                system[at(p * _SIZE + q)] = total
        used = 0
        for j in range(SAMPLES):
            used += weights[k, j] > 0
        noise = (
            _CAUTION * system[at(_RESIDUAL * _SIZE + _RESIDUAL)] / max(used - 6, 1) + _LEAST_NOISE
        )
        for p in range(PARAMETERS):
            # The factor outweighs the rounding of float32, so that no pivot can turn negative.
            system[at(p * _SIZE + p)] = (
                system[at(p * _SIZE + p)] * 1.00001 + noise * precisions[k, p]
            )
            system[at(_RESIDUAL * _SIZE + p)] += (
                noise * precisions[k, p] * (priors[k, p] - fits[k, p])
            )
        _factor(system, inverse)
        _substitute(system, inverse, SQUARED_WIDTH, move)
        room = least_width**2 - fits[k, SQUARED_WIDTH]
        held = move[SQUARED_WIDTH] < room
        if held:
            move[SQUARED_WIDTH] = room
            _substitute(system, inverse, REFLEX, move)

        # The model is linear for short steps only, and neither variance may reach zero.
        blurs, widens = move[EDGE] / fits[k, EDGE], move[SQUARED_WIDTH] / fits[k, SQUARED_WIDTH]
        shifts = abs(move[CENTRE]) / math.sqrt(fits[k, EDGE])
        excess = max(1.0, shifts, -2 * blurs, blurs / 2, -1.1 * widens, widens / 2)
        for p in range(PARAMETERS):
            fits[k, p] += move[p] / excess

        # The last three parameters' covariance needs only the last corner of L.
        reflex_edge = system[at(REFLEX * _SIZE + EDGE)] * inverse[EDGE]
        width_reflex = system[at(SQUARED_WIDTH * _SIZE + REFLEX)] * inverse[REFLEX]
        width_edge = (
            system[at(SQUARED_WIDTH * _SIZE + EDGE)] * inverse[EDGE] - width_reflex * reflex_edge
        )
        free = 0.0 if held else inverse[SQUARED_WIDTH]
        spread[k, 0] = inverse[EDGE] + reflex_edge**2 * inverse[REFLEX] + width_edge**2 * free
        spread[k, 1] = width_edge * width_reflex * free - reflex_edge * inverse[REFLEX]
        spread[k, 2] = inverse[REFLEX] + width_reflex**2 * free
        spread[k, 3] = inverse[SQUARED_WIDTH]
        for p in range(4):
            spread[k, p] *= noise
    return spread
