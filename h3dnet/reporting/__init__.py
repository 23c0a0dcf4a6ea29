"""Tables, plots and heat maps of a directory of runs."""
