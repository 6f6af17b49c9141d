"""Neuron segmentation for electron microscopy."""
