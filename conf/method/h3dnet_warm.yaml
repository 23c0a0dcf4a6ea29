# H3D-Net's MLP, which learns the result of fast and is then optimised through the full sphere tracer.
defaults: [{field: mlp}, fast@start, _self_]

_target_: h3dnet.methods.warm_start.WarmStart
name: h3dnet_warm
prior: true
pixel_mm: ${.start.pixel_mm}
size: ${size}
tracing: {marching_steps: 10, tolerance_mm: 0.15, secant_iterations: 4}
losses:
  colour: {_target_: h3dnet.fitting.losses.colour.Colour}
  mask: {_target_: h3dnet.fitting.losses.mask.Mask}
  eikonal: {_target_: h3dnet.fitting.losses.eikonal.EikonalAnywhere}
weights: {colour: 1.0, mask: 100.0, eikonal: 0.1, latent: 0.0}
distillation: {steps: 2000, batch_size: 2048, pool_size: 600000, rate: 2.0, non_face_density: 0.15, offset_sigmas_mm: [0.7, 0.7, 0.7, 0.7, 2, 2, 8, 60]}
shape_rate: 0.02
stages:
  colour:  {steps: 300, rate: 1.0, sharpness: 1600, decoder: false}
  weights: {steps: 300, rate: 0.5, sharpness: 1600, decoder: true}
  settle:  {steps: 200, rate: 0.1, sharpness: 1600, decoder: true}
