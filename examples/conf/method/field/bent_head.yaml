_target_: h3dnet_example.bent_head.BentHead
spacing_mm: 60
sigma_mm: 5
