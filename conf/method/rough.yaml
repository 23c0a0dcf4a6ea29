# The first half of fast.
defaults: [fast, _self_]

name: rough
pixel_mm: 0.6
stages: {medium: {steps: 2}, fine: {steps: 0}}
