"""High-throughput segmentation of biomedical images, retinal vessels first."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that importing the package costs nothing and starts nothing.
_HOMES = {
    "segment_batch": "jaxvessel.fundus.segment",
    "segment_iter": "jaxvessel.fundus.segment",
    "Segmenter": "jaxvessel.fundus.segment",
    "Segmentation": "jaxvessel.fundus.segment",
    "segment_archive": "jaxvessel.fundus.task",
    "Measurer": "jaxvessel.fundus.measure.photograph",
    "measure_masks": "jaxvessel.fundus.measure.masks",
    "measure_archive": "jaxvessel.fundus.measure.task",
    "segment_choroid": "jaxvessel.choroid",
    "choroid_archive": "jaxvessel.choroid",
    "train": "jaxvessel.fundus.train",
    "evaluate": "jaxvessel.fundus.evaluate",
    "write_report": "jaxvessel.report",
    "demo": "jaxvessel.fundus.demo",
    "segment_volume": "jaxvessel.em.segment",
    "segment_volumes": "jaxvessel.em.task",
    "load_model": "jaxvessel.models",
    "InputError": "jaxvessel.errors",
    "UsageError": "jaxvessel.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxvessel' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
