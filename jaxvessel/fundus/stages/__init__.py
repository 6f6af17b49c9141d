"""The steps that are taken for each photograph. A run is a list of them, and each is one file.

To add one, write a function here that returns a `Stage`, and put it in the list that
`segment_archive` makes, or in `measure.photograph.measuring_stages`.
"""

from jaxvessel.fundus.stages.stage import Eye, Stage, load_segmenters, once_per_eye, run_stages

__all__ = ["Eye", "Stage", "load_segmenters", "once_per_eye", "run_stages"]
