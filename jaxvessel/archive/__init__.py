"""Runs any task over many files: listing, resume, failures, one process or Ray."""

from jaxvessel.archive.inputs import Input
from jaxvessel.archive.results import Result, read_record, read_results
from jaxvessel.archive.run import Summary, run_archive
from jaxvessel.archive.task import Column, Output, Task

__all__ = [
    "Column",
    "Input",
    "Output",
    "Result",
    "Summary",
    "Task",
    "read_record",
    "read_results",
    "run_archive",
]
