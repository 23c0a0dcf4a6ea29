# IDR (Yariv et al., 2020). Stages are named for the epoch at which they start.
defaults: [{field: mlp}, _self_]

_target_: h3dnet.methods.neural.Neural
name: idr
prior: false
pixel_mm: 0.6
size: ${size}
tracing: {marching_steps: 10, tolerance_mm: 0.15, secant_iterations: 4}
losses:
  colour: {_target_: h3dnet.fitting.losses.colour.Colour}
  mask: {_target_: h3dnet.fitting.losses.mask.Mask}
  eikonal: {_target_: h3dnet.fitting.losses.eikonal.EikonalAnywhere}
weights: {colour: 1.0, mask: 100.0, eikonal: 0.1, latent: 0.0}
stages:
  epoch_0:    {steps: 100, rate: 1.0, sharpness: 50, decoder: true}
  epoch_100:  {steps: 150, rate: 1.0, sharpness: 50, decoder: true}
  epoch_250:  {steps: 250, rate: 1.0, sharpness: 100, decoder: true}
  epoch_500:  {steps: 250, rate: 1.0, sharpness: 200, decoder: true}
  epoch_750:  {steps: 250, rate: 1.0, sharpness: 400, decoder: true}
  epoch_1000: {steps: 250, rate: 0.5, sharpness: 800, decoder: true}
  epoch_1250: {steps: 250, rate: 0.5, sharpness: 1600, decoder: true}
  epoch_1500: {steps: 500, rate: 0.25, sharpness: 1600, decoder: true}
