"""Directory names for a sweep's jobs: readable, stable between sweeps, and distinct for distinct jobs."""

import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from h3dnet.errors import InputError
from h3dnet.runs.records import read_run
from h3dnet.runs.settings import TARGET

DEFAULT_KEYS = ("scene", "views", "method", "label", "seed")
MAX_NAME_BYTES, HASH_LENGTH = 255, 8
Labels = tuple[str, ...]


def list_labels(config: DictConfig, swept_keys: tuple[str, ...]) -> Labels:
    """Return the labels that identify a job: its scene path (or ""), followed by its settings."""
    default_keys, labels = [key for key in DEFAULT_KEYS[1:] if key in config], [str(config.get("scene") or "")]
    for key in [*default_keys, *(key for key in swept_keys if key not in (*default_keys, "scene"))]:
        value = OmegaConf.select(config, key.replace("/", "."))
        if isinstance(value, DictConfig):
            value = value.get("name") or value.get(TARGET, "").rpartition(".")[2] or value
        labels.append(str(value) if key in DEFAULT_KEYS[:-1] else f"{key}-{value}")
    return tuple(labels)


def assign_directories(sweep_directories: Mapping[Labels, Path]) -> dict[Labels, Path]:
    """Return each job's output directory. A hash is appended to names that collide or exceed MAX_NAME_BYTES."""
    names, groups = {labels: _build_name(labels) for labels in sweep_directories}, defaultdict(list)
    for labels, name in names.items():
        groups[unicodedata.normalize("NFC", name).casefold()].append(labels)  # Equal on macOS and Windows.
    directories = {}
    for group in groups.values():
        scenes = [Path(labels[0]).resolve() for labels in group]
        for labels, scene in zip(group, scenes, strict=True):
            path, hashed_path = (sweep_directories[labels] / name for name in (names[labels], _append_hash(labels)))
            is_available = len(os.fsencode(path.name)) <= MAX_NAME_BYTES and not hashed_path.exists()
            recorded_scene = _read_recorded_scene(path) if is_available else None
            is_same_scene = recorded_scene == scene and scenes.count(scene) == 1
            is_unique = len(group) == 1 and (recorded_scene is None or recorded_scene.name == scene.name)
            directories[labels] = path if is_available and (is_same_scene or is_unique) else hashed_path
    return directories


def _build_name(labels: Labels) -> str:
    scene, *settings = labels
    return "_".join(map(_sanitise_label, [Path(scene).resolve().name, *settings] if scene else settings))


def _sanitise_label(label: str) -> str:
    """Replace all but word characters, ".", "-" and Unicode combining marks (needed by many scripts) with "-"."""
    marks = "".join({character for character in label if unicodedata.category(character).startswith("M")})
    return re.sub(rf"[^\w.{marks}-]+", "-", label).strip("-")


def _append_hash(labels: Labels) -> str:
    scene, *settings = labels
    digest = hashlib.sha256(ascii([Path(scene).absolute().name, *settings]).encode()).hexdigest()[:HASH_LENGTH]
    return f"{_build_name(labels).encode()[: MAX_NAME_BYTES - HASH_LENGTH - 1].decode(errors='ignore')}-{digest}"


def _read_recorded_scene(directory: Path) -> Path | None:
    with suppress(InputError, KeyError):
        return Path(read_run(directory)["settings"]["scene"])
    return None
