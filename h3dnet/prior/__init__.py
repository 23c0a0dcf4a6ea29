"""Shape models and the stored priors that initialise them."""
