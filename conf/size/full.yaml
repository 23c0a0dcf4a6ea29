# The published network sizes of idr and h3dnet. Other methods ignore this group.
name: full
sdf: {code: 0, width: 512, depth: 8, frequencies: 6}
colour_width: 512
colour_depth: 4
features: 256
rays: 2048
samples: 100
steps: null
sdf_rate: 1.0e-4
colour_rate: 1.0e-4
code_rate: 1.0e-2
