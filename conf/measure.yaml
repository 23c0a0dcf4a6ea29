defaults: [common, _self_]

run: ???  # An output directory of reconstruct, or a directory of them.
out: ${run}/measurements
