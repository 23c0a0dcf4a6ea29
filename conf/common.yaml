# Settings of every command. run.json records each run, so Hydra's logs and output files are disabled or moved.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

out: ???
overwrite: false

hydra:
  output_subdir: null
  run: {dir: .}
  sweep: {dir: "${out}/.h3dnet/sweep", subdir: .}
