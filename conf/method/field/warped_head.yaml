_target_: h3dnet.prior.warped_head.WarpedHead
lattice_mm: 10
doubling_mm: 45
pose_sigmas: [0.1, 0.1, 0.1, 10, 10, 10, 0.1]
second_code_sigma: 0.7
second_code_radii: [1.0, 1.7]
cover_blend_mm: 40
