"""The optimiser and precision that suit small convolutional networks."""

from typing import Any

import jax
import optax


def training_dtype() -> str:
    """Return the dtype for activations: float32 on a CPU, and bfloat16 on an accelerator.

    Weights are always float32.

    Example:
        >>> training_dtype() == ("float32" if jax.default_backend() == "cpu" else "bfloat16")
        True
    """
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def muon(learning_rate: float, steps: int, weight_decay: float = 0.05) -> Any:
    """Return an optax optimiser: Muon for kernels, and Adam for the rest.

    The learning rate warms up, and then falls linearly to zero over `steps`.

    The learning rate is on AdamW's scale.

    Example:
        >>> import numpy as np
        >>> optimizer, biases = muon(0.01, steps=5), [np.zeros(1, np.float32)]
        >>> (step,), _ = jax.jit(optimizer.update)([biases[0] + 1], optimizer.init(biases), biases)
        >>> step.item() < 0  # against the gradient
        True
    """
    warm_up = max(1, min(200, steps // 10))
    schedule = optax.join_schedules(
        [
            optax.linear_schedule(learning_rate / warm_up, learning_rate, warm_up),
            optax.linear_schedule(learning_rate, 0, max(1, steps - warm_up)),
        ],
        [warm_up],
    )

    def as_matrix(weight: jax.Array) -> Any:
        if weight.ndim < 2 or weight.shape[-1] < 8:  # biases, and heads with a few outputs
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(weight.ndim - 1)), weight.ndim - 1)

    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.contrib.muon(
            schedule,
            weight_decay=weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda weights: jax.tree.map(as_matrix, weights),
        ),
    )
