"""Neuron segmentation: the watershed, the region graph, edge scores and the merge loops."""
