"""Readers and writers for images, video, cameras, scenes and meshes."""
