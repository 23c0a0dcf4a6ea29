"""Pretrained networks that find faces, landmarks, eyes and people in images."""
