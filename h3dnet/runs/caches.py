"""Cache directories, with a temporary fallback for a read-only user cache."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path


@cache
def get_temporary_cache() -> Path:
    """Return a private directory that is removed when the process exits."""
    directory = Path(tempfile.mkdtemp(prefix="h3dnet-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def is_writable(directory: Path) -> bool:
    """Return whether a file can be created in `directory`, which is created if it is missing."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True
