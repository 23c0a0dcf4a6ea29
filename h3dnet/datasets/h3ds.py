"""The scenes of an H3DS download directory, and their official view sets."""

from pathlib import Path
from typing import Any

from h3dnet.errors import InputError
from h3dnet.runs.files import read_json, read_text, wrap_read_errors

VERSION_FILE = "version.txt"


def _read_catalogues() -> dict[str, dict[str, Any]]:
    return read_json(Path(__file__).with_suffix(".json"), "the list of H3DS's scenes")["versions"]


def _select_catalogue(root: Path) -> dict[str, Any]:
    with wrap_read_errors(path := root / VERSION_FILE, "H3DS's version"):
        version = read_text(path).strip()
    if version not in (catalogues := _read_catalogues()):
        raise InputError(f"{path} has unsupported H3DS version {version!r}: expected {' or '.join(catalogues)}.")
    return catalogues[version]


def is_scene(path: Path) -> bool:
    return (path.parent / VERSION_FILE).is_file() and any(path.name in scenes for scenes in _read_catalogues().values())


def read_official_view_sets(scene: Path) -> dict[str, list[int]]:
    """Return the view indices by view count. Empty if `scene` is not in an H3DS directory."""
    return _select_catalogue(scene.parent).get(scene.name, {}).get("views", {}) if is_scene(scene) else {}


def list_scenes(root: Path, tag: str | None) -> list[Path]:
    """List every scene that `root` should contain, so that missing scenes fail."""
    catalogue = _select_catalogue(root)
    if tag and tag not in (tags := {tag_name for scene in catalogue.values() for tag_name in scene["tags"]}):
        raise InputError(f"tag={tag} is not an H3DS tag: use {', '.join(sorted(tags))}.")
    return [root / name for name, scene in catalogue.items() if not tag or tag in scene["tags"]]
