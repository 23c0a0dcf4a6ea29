"""Run directories, configuration, devices and input limits."""
