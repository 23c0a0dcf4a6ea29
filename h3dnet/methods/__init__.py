"""Each method turns Observations into a FittedHead."""
