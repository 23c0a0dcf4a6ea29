defaults: [fast, _self_]

name: symmetric
losses:
  symmetry: {_target_: h3dnet_example.symmetry.Symmetry, sigma_mm: 2.0}
