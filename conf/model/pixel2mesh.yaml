# @package _global_
# The network of method=pixel2mesh. Each step uses one subject, regardless of train.heads.
builtin_prior: pixel2mesh
steps: 14000
network: {kind: pixel2mesh, initial: mean_head, vertices: 256, width: 48, depth: 2, residual: true, unpooling: true}
weights: {chamfer: 1.0, normal: 6.0, laplacian: 8.0, edge: 1.0}
data: {people: 400, samples: 16000}
train: {points: 8000, checkpoint_every: 2000}
