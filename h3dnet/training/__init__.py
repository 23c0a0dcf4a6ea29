"""Training of head priors and Pixel2Mesh."""
