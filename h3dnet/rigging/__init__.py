"""Registration of a rigged template to a reconstructed head, with its bones, morph targets and texture maps."""
