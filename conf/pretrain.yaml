defaults:
  - common
  - _self_
  - size: full
  - model: fast
  - ablation: none
  - experiment: null

facekit: null  # A clone of ICT-FaceKit, to train on synthetic subjects. Set one of facekit, scans and meshes.
scans: null    # For a prior: a directory of head scans in OBJ, PLY, STL or GLB format.
meshes: null   # For Pixel2Mesh: a directory of meshes of any object, in the same formats.
init: null     # Initial weights, which also define the network: a file, or "shipped" for the built-in weights.
cache: null    # A sample cache directory that several runs can use. Defaults to samples/ in out.
seed: 0
device: auto

weights: {}
data: {people: 2000, samples: 5000, scan_samples: 24000, held_out: 16, anchor_heads: 96}
train: {heads: 64, points: 96, rate: 1.0, checkpoint_every: 1000}
