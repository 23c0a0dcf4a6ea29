"""Atomic file writes, and file reads with descriptive errors."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from h3dnet.errors import InputError
from h3dnet.migrations import migrate_content
from h3dnet.runs import limits


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def to_path(value: object, name: str) -> Path:
    """Convert the Python API argument `name` to a Path, or raise InputError."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, not a {type(value).__name__}.")
    return Path(value)


def remove_path(path: Path) -> None:
    """Delete a file, symlink or directory tree if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def wrap_read_errors(path: Path, description: str) -> Iterator[None]:
    """Raise an InputError with `path` and `description` if the file is missing or the block fails to parse it."""
    if not path.is_file():
        raise InputError(f"{path} is missing: expected {description}.")
    try:
        yield
    except (InputError, MemoryError):
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path} cannot be read as {description}: the encoding must be UTF-8.") from error
    except KeyError as error:
        raise InputError(f"{path} cannot be read as {description}: key {error} is missing.") from error
    except Exception as error:
        cause = str(error).partition("\n")[0] if path.stat().st_size else "the file is empty"
        raise InputError(f"{path} cannot be read as {description} ({cause}).") from error


@contextmanager
def open_npz(path: Path, description: str) -> Iterator[Mapping[str, np.ndarray]]:
    with wrap_read_errors(path, description), np.load(path, allow_pickle=False) as archive:
        limits.ARCHIVE.check_size(sum(member.file_size for member in archive.zip.infolist()), path)
        yield archive


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def read_text(path: Path) -> str:
    limits.TEXT.check_size(path.stat().st_size, path)
    return path.read_text(encoding="utf-8-sig")


def read_json(path: Path, description: str, preprocess: Callable[[str], str] = str) -> Any:
    with wrap_read_errors(path, description):
        limits.TEXT.check_size(path.stat().st_size, path)
        content = path.read_bytes()
        return json.loads(preprocess(content.decode(json.detect_encoding(content))))


@contextmanager
def open_document(path: Path, file_format: str, description: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON file `path`, migrated to the current version of `file_format`, inside `wrap_read_errors`."""
    with wrap_read_errors(path, description):
        yield migrate_content(path, file_format, read_json(path, description))


def hash_file(path: Path) -> str:
    with wrap_read_errors(path, "an input file"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
