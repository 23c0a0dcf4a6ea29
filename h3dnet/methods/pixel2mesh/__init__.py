"""Pixel2Mesh (Wang et al., 2018): feed-forward mesh reconstruction."""
