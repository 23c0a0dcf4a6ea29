# @package _global_
# The prior of method=h3dnet: an MLP auto-decoder whose width and depth are set by size=.
builtin_prior: h3dnet-${size.name}
steps: 24000
network: {kind: plain, code: 256, width: "${size.sdf.width}", depth: "${size.sdf.depth}", frequencies: "${size.sdf.frequencies}"}
train: {checkpoint_every: 3000}
