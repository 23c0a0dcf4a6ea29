# @package _global_
# The h3dnet prior at the published size. It starts as the small prior, widened and deepened, so it trains on a CPU.
defaults: [h3dnet, _self_]

builtin_prior: h3dnet-small
init: shipped
steps: 6000
network: {kind: grown}
train: {heads: 64, points: 32, checkpoint_every: 3000}
