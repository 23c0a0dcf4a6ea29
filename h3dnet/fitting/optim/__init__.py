"""Nonlinear least squares over the shape, the cameras and the motion."""
