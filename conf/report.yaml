defaults: [common, _self_]

runs: ???
out: ${runs}/report
scale_mm: 3.0  # The upper limit of the heat maps' colour scale.
