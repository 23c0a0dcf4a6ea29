"""Converts input images to observations: faces, landmarks, masks and cameras."""
