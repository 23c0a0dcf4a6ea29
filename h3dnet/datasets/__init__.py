"""H3DS, 3DFAW and scenes in their layouts. No other package reads ground truth."""
