"""View selection, including the named view sets V1 to V32."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.optimize

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import angles_to_directions, sample_farthest_directions
from h3dnet.io.layout import VIEWS_FILE
from h3dnet.io.scene import SceneDirectory
from h3dnet.runs.files import read_json

YAWS_DEG = {1: [0.0], 3: [0.0, -45, 45], 4: [-45.0, 45, -90, 90]}
YAWS_DEG |= {count: [360 * index / count for index in range(count)] for count in (8, 16, 32)}
MAX_VIEWS = 64
"""More views add run time but no accuracy, so `all` is subsampled evenly to this count."""

ViewSpec = str | Sequence[int]
"""`all`, a view set name such as `V3`, or a list of view numbers."""


def find_nearest_views(directions: Array, count: int) -> list[int]:
    """Return the indices of the cameras nearest to set V`count`, given head-frame `directions` to the cameras."""
    targets = angles_to_directions(np.array(YAWS_DEG[count]), np.zeros(count))
    angles = np.arccos((targets @ directions.T).clip(-1, 1))
    return sorted(scipy.optimize.linear_sum_assignment(angles**2)[1].tolist())


def choose_views(
    scene: SceneDirectory, views: ViewSpec, official_sets: Mapping[str, list[int]], find_directions: Callable[[], Array]
) -> list[int]:
    """Resolve `views` to view numbers. `find_directions` is called only if the views must be selected by yaw."""
    if isinstance(views, str) and views.lower() == "all":
        axes = scene.get_cameras(scene.views).rotations[:, 2].numpy()
        return [scene.views[index] for index in sample_farthest_directions(axes, MAX_VIEWS)]
    if (count := parse_set_size(views)) is None:
        return validate_views(views, scene.views, f"views={views}", scene.path)
    if (members := {**official_sets, **read_view_sets(scene.path)}.get(str(count))) is not None:
        return validate_views(members, scene.views, f"The scene's V{count}", scene.path)
    if count not in YAWS_DEG:
        raise InputError(f"views=V{count} is unknown: use {', '.join(f'V{size}' for size in YAWS_DEG)}, all or a list.")
    if count > len(scene.views):
        raise InputError(f"views=V{count} needs {count} views, but {scene.path} has {len(scene.views)}.")
    if count == len(scene.views):
        return scene.views
    return [scene.views[index] for index in find_nearest_views(find_directions(), count)]


def parse_set_size(views: ViewSpec) -> int | None:
    """Return the view count in a set name such as V3, or None if `views` is not a set name."""
    if isinstance(views, int):
        raise InputError(f"views={views} is ambiguous: use views=V{views} for a set, or views=[{views}] for one view.")
    return int(match[1]) if isinstance(views, str) and (match := re.fullmatch(r"[vV](\d+)", views)) else None


def read_view_sets(directory: Path) -> dict[str, list[int]]:
    """Read views.json, and return the view numbers keyed by set size."""
    content = read_json(path, "the view sets") if (path := directory / VIEWS_FILE).exists() else {}
    if not isinstance(content, dict):
        raise InputError(f'{path} should map each set to its views, like {{"3": [0, 4, 28]}}.')
    view_sets = {name.strip().upper().removeprefix("V"): views for name, views in content.items()}
    if invalid := [name for name, views in view_sets.items() if name.isdigit() and not _is_view_list(views)]:
        raise InputError(f"V{invalid[0]} in {path} should be a list of unquoted integers, like [0, 4, 28].")
    return {name: views for name, views in view_sets.items() if name.isdigit()}


def validate_views(views: Any, available: Collection[int], label: str, scene: Path | str) -> list[int]:
    if not _is_view_list(views):
        raise InputError(f"{label} is unknown: use a set such as V3, all, or a list such as [0,4,28].")
    if missing := sorted(set(views) - set(available)):
        raise InputError(f"{label} names view {missing[0]}, which {scene} does not have.")
    return sorted(set(views))


def _is_view_list(views: object) -> bool:
    return isinstance(views, Sequence) and bool(views) and all(type(view) is int for view in views)
