"""Package data directories and optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from h3dnet.errors import InputError

PACKAGE = Path(__file__).resolve().parents[1]


def get_resource_path(name: str) -> Path:
    """Return the data directory `name`: inside the package in a wheel, next to the package in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert an ImportError in the block to an InputError that names `feature` and the `extra` to install."""
    try:
        yield
    except ImportError as error:
        # Install from source: h3dnet is not on PyPI, where the name could belong to another project.
        command = f'pip install ".[{extra}]"'
        raise InputError(f"{feature} needs {error.name}: run {command} in h3dnet's source directory.") from error
