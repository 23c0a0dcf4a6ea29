"""Entry point for `python -m h3dnet` and torchrun."""

from h3dnet.cli.main import main

main()
