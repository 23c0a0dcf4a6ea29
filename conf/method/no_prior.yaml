# An ablation of fast: it starts from an ellipsoid, so the grids may move the face as far as the rest.
defaults: [fast, _self_]

name: no_prior
prior: false
weights: {landmarks: 0.0, lids: 0.0, ear_outline: 0.0, hairline: 0.0, contours: 0.0}
stages: {code: {free: [latents, cameras, motion, coarsest_grid]}}
grids: {coarsest_grid: {face_mm: 8.0}, coarse_grid: {face_mm: 4.0}, medium_grid: {face_mm: 1.5}, fine_grid: {face_mm: 0.5, non_face_mm: 0.5}}
