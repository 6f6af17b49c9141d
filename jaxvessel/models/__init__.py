"""Networks, the model file and the shipped models. Only `networks` and its kin import JAX."""

from jaxvessel.models.file import Model, load_model, save_model, shipped_models
from jaxvessel.models.precision import PRECISIONS, check_precision, choose_backend
from jaxvessel.models.tiling import Backend, Tiling

__all__ = [
    "PRECISIONS",
    "Backend",
    "Model",
    "Tiling",
    "check_precision",
    "choose_backend",
    "load_model",
    "save_model",
    "shipped_models",
]
