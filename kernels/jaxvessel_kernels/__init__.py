"""Compiled array functions for jaxvessel. They do no I/O and know nothing of files or models."""
