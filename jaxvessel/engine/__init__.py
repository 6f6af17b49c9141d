"""Runs a model over an image of any size: patch grid, batches, devices, stitched map."""

from jaxvessel.engine.runner import Engine

__all__ = ["Engine"]
