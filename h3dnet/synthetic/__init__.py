"""Procedural generation and rendering of synthetic heads."""
