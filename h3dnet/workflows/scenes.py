"""Load a scene and select its views."""

from pathlib import Path

import numpy as np

from h3dnet.datasets.h3ds import read_official_view_sets
from h3dnet.geometry.arrays import Array
from h3dnet.io.scene import Scene, SceneDirectory
from h3dnet.io.view_sets import ViewSpec, choose_views
from h3dnet.preprocess.head_pose import estimate_head_pose
from h3dnet.prior.prior import load_prior
from h3dnet.runs.files import to_path

MAX_SEARCH_VIEWS = 40


def load_scene(path: Path | str, views: ViewSpec = "all") -> Scene:
    """Load the selected `views` of a scene: `all`, a view set such as `V3`, or a list of view numbers."""
    directory = SceneDirectory(to_path(path, "path"))
    return directory.load_views(select_views(directory, views))


def select_views(directory: SceneDirectory, views: ViewSpec) -> list[int]:
    def compute_view_directions() -> Array:
        """This head pose is for view selection only: the fit estimates it again from the selected views."""
        search_views = directory.views[:: int(np.ceil(len(directory.views) / MAX_SEARCH_VIEWS))]
        head_pose = estimate_head_pose(directory.load_views(search_views, with_cues=False), load_prior().anchors)
        return head_pose.compute_view_directions(directory.get_cameras(directory.views).centres.numpy())

    return choose_views(directory, views, read_official_view_sets(directory.path.absolute()), compute_view_directions)
