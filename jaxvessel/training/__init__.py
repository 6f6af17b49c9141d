"""The one training loop, with samplers and augmentation that run on the device."""

from jaxvessel.training.loop import fit
from jaxvessel.training.optimizers import muon, training_dtype

__all__ = ["fit", "muon", "training_dtype"]
