# @package _global_
# The prior of method=fast.
builtin_prior: head
steps: 10000
network: {kind: warp, code: 256, width: 192, depth: 3, frequencies: 48, coarse_cell_mm: 8.0, fine_cell_mm: 1.5}
