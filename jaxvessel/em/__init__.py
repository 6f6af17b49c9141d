"""Neuron segmentation for electron microscopy. Only a pixel network imports JAX."""

from importlib import import_module
from typing import Any

_HOMES = {
    "open_volume": "volume",
    "Volume": "volume",
    "train_model": "train",
    "load_em_model": "model",
    "EmModel": "model",
    "segment_volume": "segment",
    "segment_volumes": "task",
    "Work": "stages",
    "evaluate_model": "evaluate",
    "score": "metrics",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
