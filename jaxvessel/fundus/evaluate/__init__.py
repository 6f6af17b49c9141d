"""Scores a model, an output folder or a second observer against the labels of an index."""

from jaxvessel.fundus.evaluate.run import evaluate
from jaxvessel.fundus.evaluate.tables import Evaluation

__all__ = ["Evaluation", "evaluate"]
