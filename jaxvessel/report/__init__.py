"""One offline HTML page that shows whether to trust an output folder."""

from jaxvessel.report._write import write_report

__all__ = ["write_report"]
