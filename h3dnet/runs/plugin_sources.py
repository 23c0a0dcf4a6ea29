"""Hashes of the source files of the plug-ins in a method's settings. They are part of a run's identity."""

import ast
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from h3dnet.runs.files import hash_file
from h3dnet.runs.settings import TARGET


def hash_plugin_sources(settings: object) -> dict[str, str]:
    """Return the source file hashes of every `_target_` package and of the local packages that it imports."""
    pending, visited, hashes = set(_list_target_packages(settings)), {"h3dnet"}, {}
    while pending := pending - visited:
        visited.add(package := pending.pop())
        for name, path in _list_source_files(package).items():
            hashes[f"source/{name}"] = hash_file(path)
            pending |= set(filter(_is_local, _list_imported_packages(path)))
    return dict(sorted(hashes.items()))


def _list_target_packages(settings: object) -> Iterator[str]:
    if isinstance(settings, Mapping):
        if isinstance(target := settings.get(TARGET), str):
            yield target.partition(".")[0]
        settings = list(settings.values())
    for child in settings if isinstance(settings, list) else ():
        yield from _list_target_packages(child)


def _locate_package(package: str) -> list[Path]:
    """Return a top-level package's directories, or a module's file, without importing it."""
    with suppress(ValueError):
        if spec := find_spec(package):
            locations = spec.submodule_search_locations or ([spec.origin or ""] if spec.has_location else [])
            return [Path(location) for location in locations if location]
    return []


def _list_source_files(package: str) -> dict[str, Path]:
    return {
        path.relative_to(location.parent).as_posix(): path
        for location in _locate_package(package)
        for path in (location.rglob("*.py") if location.is_dir() else [location])
        if path.is_file()
    }


def _list_imported_packages(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # A file that does not parse cannot be imported either.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _is_local(package: str) -> bool:
    """Return whether a package is installed outside the standard library and site-packages."""
    standard_library = Path(sysconfig.get_path("stdlib"))
    return not any(
        location.is_relative_to(standard_library) or {"site-packages", "dist-packages"}.intersection(location.parts)
        for location in _locate_package(package)
    )
