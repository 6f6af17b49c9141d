"""Choroid boundaries in one OCT B-scan. Arrays are (depth, width); callers add the batch."""
