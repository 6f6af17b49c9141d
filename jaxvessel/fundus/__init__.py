"""Colour fundus photographs: field of view, vessels and their measurements."""
