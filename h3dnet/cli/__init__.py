"""The command-line interface. It converts Hydra configs to job dataclasses for the workflows."""
