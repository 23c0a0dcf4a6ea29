"""Training of Pixel2Mesh on rendered meshes."""
