# An ablation of fast with no residual grids, as in a morphable model.
defaults: [fast, _self_]

name: prior_only
weights: {ears: 0.0}
hull_clip: {slack_mm: 8}
stages:
  coarse: {free: [latents, cameras, motion]}
  medium: {free: [latents, cameras, motion]}
  fine: {free: [latents, cameras, motion], losses: "${..medium.losses}"}
