defaults: [common, _self_]

run: ???  # What reconstruct wrote, or a folder of such runs.
out: ${run}/rig
texture_size: 2048
