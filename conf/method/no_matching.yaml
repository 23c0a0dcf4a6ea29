# An ablation of fast: silhouettes, landmarks and shading alone.
defaults: [fast, _self_]

name: no_matching
weights: {matching: 0.0, search: 0.0, tracks: 0.0, reprojection: 0.0, photometric_bundle: 0.0}
