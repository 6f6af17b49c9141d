"""The parameters of one layer, for every network."""

import jax.numpy as jnp
from flax import nnx
from jax import Array


class Layer(nnx.Module):
    """A kernel `(*taps, in, out)` with its bias."""

    def __init__(self, kernel: Array) -> None:
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.Param(jnp.zeros(kernel.shape[-1]))

    def like(self, x: Array) -> tuple[Array, Array]:
        return self.kernel[...].astype(x.dtype), self.bias[...].astype(x.dtype)
