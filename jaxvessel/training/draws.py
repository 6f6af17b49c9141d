"""Random numbers for augmenting one training example."""

import math

import jax
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri


class Draws:
    """Hands out `count` random numbers that were drawn at once, since each draw is slow to compile.

    `strength` scales the probability of every `chance`.
    """

    def __init__(self, key: Array, count: int, strength: float = 1.0) -> None:
        numbers = jax.random.uniform(key, (count,), minval=1e-6, maxval=1 - 1e-6)
        self._numbers = lax.optimization_barrier(numbers)
        self._used, self._strength = 0, strength

    def between(self, low: float | Array, high: float | Array, *shape: int) -> Array:
        """Return uniform numbers of this shape."""
        start, self._used = self._used, self._used + math.prod(shape)
        return low + (high - low) * self._numbers[start : self._used].reshape(shape)

    def factor(self, low: float | Array, high: float | Array) -> Array:
        """Return a number whose logarithm is uniform."""
        return low * (high / low) ** self.between(0, 1)

    def chance(self, probability: float) -> Array:
        """Return true with this probability."""
        return self.between(0, 1) < probability * self._strength

    def field(self, cells: int, side_px: int) -> Array:
        """Return smooth noise (side_px, side_px) of about unit spread, `cells` bumps a side."""
        distance = np.subtract.outer(np.linspace(0, cells - 1, side_px), np.arange(cells))
        bumps = np.exp(-((distance / 0.9) ** 2))
        bumps = (bumps / np.linalg.norm(bumps, axis=1, keepdims=True)).astype(np.float32)
        return bumps @ ndtri(self.between(0, 1, cells, cells)) @ bumps.T
