"""Meshing, verification, texturing and export of a fitted head."""
