"""Labelled synthetic portraits, which train the dense predictor."""
