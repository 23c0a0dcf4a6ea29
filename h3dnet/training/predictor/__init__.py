"""Training of the dense predictor's decoder on synthetic portraits."""
