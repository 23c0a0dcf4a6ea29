# @package _global_
# The decoder of the dense predictor. data.samples is the number of images of each subject.
builtin_prior: predictor
steps: 4000
network: {kind: predictor, width: 192, depth: 3}
weights: {parts: 8.0, canonical: 1.0, normals: 1.0}
data: {people: 860, samples: 5, held_out: 40}
train: {heads: 8}
