"""Removes directories, which can contain user names, from paths in shareable output."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

HOME_PARENTS = ("home", "users")
MAX_PATH_LENGTH = 4096


def strip_directories(text: str, known_paths: Iterable[Path] = ()) -> str:
    """Reduce the paths in `text` to file names.

    Paths may contain spaces, so a prefix counts as a directory if it exists or is an ancestor of one of `known_paths`.
    """
    directories = {str(directory) for path in known_paths for directory in (path, *path.parents)}
    segments, offset = [], 0
    separators = [match.end() for match in re.finditer(r"[\\/](?=[^\s,])", text)]
    for start in (match.start() for match in re.finditer(r"(?<![^\s'\"(=])\S", text)):
        ends = (end for end in reversed(separators) if offset <= start < end <= start + MAX_PATH_LENGTH)
        prefix_ends = (end for end in ends if text[start : end - 1] in directories or os.path.isdir(text[start:end]))  # noqa: PTH112
        if end := next(prefix_ends, 0):
            segments.append(text[offset:start])
            offset = end
    return "".join([*segments, text[offset:]])


def build_display_names(paths: Iterable[Path]) -> dict[Path, str]:
    """Return a unique name per path. Duplicate file names get their parent (unless a home directory), then an index."""
    names = {path: path.name for path in sorted(set(paths))}
    counts = Counter(names.values())
    for path in names:
        if counts[path.name] > 1 and path.parent.parent.name.lower() not in HOME_PARENTS and path.parent != Path.home():
            names[path] = f"{path.parent.name}/{path.name}"
    counts = Counter(names.values())
    return {path: name if counts[name] == 1 else f"{name} ({i})" for i, (path, name) in enumerate(names.items(), 1)}
