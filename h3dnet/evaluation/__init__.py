"""Alignment of a mesh to a ground-truth scan, and error metrics."""
