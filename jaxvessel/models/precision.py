"""Chooses the number format in which a model runs."""

from collections.abc import Sequence
from typing import Any

from jaxvessel.errors import UsageError
from jaxvessel.models.file import Model
from jaxvessel.models.tiling import Backend

# Not float16: activations of the larger U-Nets overflow it.
PRECISIONS = ("int8", "float32", "bfloat16")


def check_precision(precision: str | None) -> None:
    """Raise a `UsageError` unless `precision` is one of `PRECISIONS`, or None for the default."""
    if precision not in (None, *PRECISIONS):
        raise UsageError(f"precision must be one of {PRECISIONS}, not {precision!r}")


def choose_backend(
    model: Model | None, devices: Sequence[Any], precision: str | None = None
) -> Backend:
    """Return the platform and the precision in which `model` will run on these JAX devices.

    Args:
        model: The model, or None for a network that does not come from a model file.
        devices: The devices, all of one platform.
        precision: One of `PRECISIONS`. By default a CPU runs a calibrated model in int8 and any
            other in float32, and an accelerator uses bfloat16.

    Example:
        >>> import jax
        >>> choose_backend(None, jax.devices("cpu")).dtype
        'float32'
    """
    check_precision(precision)
    calibrated = model is not None and model.calibration_checksum is not None
    if precision == "int8" and not calibrated:
        raise UsageError(
            "this model is not calibrated for the precision int8; leave the precision out, "
            "or use a U-Net that `jaxvessel train` wrote with this version"
        )
    platform = devices[0].platform
    usual = "bfloat16" if platform != "cpu" else "int8" if calibrated else "float32"
    if platform == "cpu" and model and model.architecture.get("name") == "liskowski":
        precision = "float32"  # 16-bit floats would be slower as well as coarser
    return Backend(platform, precision or usual)
