"""Sphere tracing, and rendering of fields and meshes."""
