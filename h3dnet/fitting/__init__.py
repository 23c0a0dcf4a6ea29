"""Per-scene optimisation: sampling, losses and solvers."""
