"""Brings samples of any depth to 8 bits, on a scale that hot pixels and lettering do not move."""

from typing import Any

import numpy as np

_OVERSHOOT = 1.25  # Interpolation takes floats a little past black and white.
_MAX_CLUSTER_PX = 4  # Faults up to this wide are mended wholly.
_MIN_OUTLIERS = 4  # However small the picture, this many samples may be faulty.


def to_uint8(samples: np.ndarray, scale: tuple[float, float] | None = None) -> np.ndarray:
    """Scale (..., height, width, channel) samples of any real type to run from 0 to 255.

    `scale` is the values of black and white, if they are not to come from these samples alone.
    """
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype == bool:
        return samples.astype(np.uint8) * 255
    samples = _finite(samples)
    least, top = _extremes(samples)
    black, white = scale or _black_and_white(samples, least, top)
    span = (white - black) or 1
    low, high = black - span * (_OVERSHOOT - 1), black + span * _OVERSHOOT
    if samples.dtype.kind in "ui" and black == 0:
        scaled, high = samples >> (int(white).bit_length() - 8), white
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = samples.astype(np.float32, copy=False) - black
            np.rint(np.multiply(scaled, 255 / span, out=scaled), out=scaled)
    if float(least) < black or float(top) > white:
        scaled.clip(0, 255, out=scaled)
    levels = scaled.astype(np.uint8)
    if float(least) < low or float(top) > high:
        _mend(levels, (samples < np.float64(low)) | (samples > np.float64(high)))
    return levels


def shared_scale(parts: list[np.ndarray]) -> tuple[float, float]:
    """Return the `scale` on which `to_uint8` would put these arrays if they were one."""
    samples = _finite(np.concatenate(parts, axis=None))
    return _black_and_white(samples, *_extremes(samples))


def inverted(samples: np.ndarray) -> np.ndarray:
    """Turn samples in which the least value is white into ones in which it is black."""
    if samples.dtype in (np.uint8, bool):
        return ~samples
    if samples.dtype.kind == "u":  # The depth is kept, for a scale that other frames may share.
        white = int(_white(samples, samples.max()))
        return white - samples.clip(None, white)
    return ~to_uint8(samples)


def widened(samples: np.ndarray, white: int) -> np.ndarray:
    """Scale integers from 0 to `white`, which is at most 255, to the whole range of uint8."""
    return np.rint(np.arange(256) * (255 / white)).clip(0, 255).astype(np.uint8)[samples]


def _mend(levels: np.ndarray, faulty: np.ndarray) -> None:
    """Give each of a few faulty samples the median of its sound neighbours."""
    if np.count_nonzero(faulty) > _MIN_OUTLIERS + faulty.size // 1000:
        return  # Lettering, which stays as it would look in an 8-bit file
    height, width = faulty.shape[-3:-1]
    steps = np.mgrid[-1:2, -1:2].reshape(2, 9, 1)
    at = np.array(np.nonzero(faulty))
    for _ in range(_MAX_CLUSTER_PX // 2):  # From a cluster's edge inwards
        rows, columns = (
            (at[-3] + steps[0]).clip(0, height - 1),
            (at[-2] + steps[1]).clip(0, width - 1),
        )
        around = (*at[:-3], rows, columns, at[-1])
        neighbours = np.ma.masked_array(levels[around], faulty[around])
        is_edge = neighbours.count(axis=0) > 0
        edge, at = tuple(at[:, is_edge]), at[:, ~is_edge]
        levels[edge], faulty[edge] = np.ma.median(neighbours, axis=0)[is_edge], False
        if not at.size:
            break


def _finite(samples: np.ndarray) -> np.ndarray:
    """Return floats as float32 with 0 for NaN and infinity, and integers wide enough for 255."""
    if samples.dtype.kind != "f":
        return samples.astype(np.int16) if samples.dtype == np.int8 else samples
    with np.errstate(over="ignore", invalid="ignore"):
        samples = samples.astype(np.float32, copy=False)
    is_finite = np.isfinite(samples)
    return samples if is_finite.all() else np.where(is_finite, samples, 0)


def _extremes(samples: np.ndarray) -> tuple[Any, Any]:
    return 0 if samples.dtype.kind == "u" else samples.min(), samples.max()


def _black_and_white(samples: np.ndarray, least: Any, top: Any) -> tuple[float, float]:
    """Return the values that stand for black and for white."""
    if least < 0:
        low, high = _inner_end(samples, least), _inner_end(samples, top)
        if low < min(0, (1 - _OVERSHOOT) * high):  # Signed or standardised: zero is not black.
            reach = (high - low) / 2 or np.inf
            kept = samples[
                (samples >= np.float64(low - reach)) & (samples <= np.float64(high + reach))
            ]
            return float(kept.min()), float(kept.max())
    return 0, _white(samples, top)


def _white(samples: np.ndarray, top: Any) -> float:
    """Return the top of the smallest even bit depth that holds all but outliers.

    Headers cannot be trusted for this: cameras put 12 bits in files that say 16.
    """
    margin = _OVERSHOOT if samples.dtype.kind == "f" else 1
    whites = [1] * (margin > 1) + [2**bits - 1 for bits in range(8, 129, 2)]
    enough = next(n for n, white in enumerate(whites) if float(top) <= white * margin)
    if enough == 0:
        return whites[0]
    if np.count_nonzero(samples > whites[enough - 1] * margin) > samples.size // 10:
        return whites[enough]  # The usual case: too many to be outliers
    inner = _inner_end(samples, top)
    if inner > 0:  # Otherwise the few bright samples are all that the picture shows.
        tail = samples[samples > inner].astype(np.float64)
        for white in whites[:enough]:
            if inner <= white * margin and _is_detached(tail, white * margin, samples.size):
                return white
    return whites[enough]


def _most_outliers(samples: np.ndarray, extreme: np.generic) -> int:
    """Return how many samples at one end of the range may be faults or lettering.

    That is one in a thousand, and any area of exactly the extreme value with its smoothed edge.
    """
    flat = int(np.count_nonzero(samples == extreme))
    lettering = 20 * flat if flat <= samples.size / 20 else 0
    return min(_MIN_OUTLIERS + samples.size // 1000 + lettering, samples.size // 10)


def _inner_end(samples: np.ndarray, extreme: np.generic) -> float:
    """Return the value at one end of the range, once all that may be outliers are left out."""
    count = _most_outliers(samples, extreme)
    rank = count if extreme == samples.min() else samples.size - 1 - count
    return float(np.partition(samples, rank, axis=None)[rank])


def _is_detached(tail: np.ndarray, limit: float, size: int) -> bool:
    """Say whether the samples over `limit` are outliers, and not the picture's own highlights.

    Highlights crowd just over the limit. Outliers lie at the top, or are spread evenly up to it.
    """
    top = tail.max()
    below_top = tail[tail < top]
    near = np.count_nonzero((below_top > limit) & (below_top <= 2 * limit))
    far = np.count_nonzero(below_top > 2 * limit)
    if_even = far * limit / max(top - 2 * limit, limit)
    is_top_near = top <= 2 * limit and np.count_nonzero(tail == top)
    return bool(near + is_top_near <= _MIN_OUTLIERS + size / 10_000 + 3 * if_even)
