"""Head pose estimation for a scan in any pose and unit, by detecting the face in rendered views."""

from contextlib import suppress

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from h3dnet.errors import FitError, InputError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras, angles_to_directions
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import make_similarity, transform_points
from h3dnet.io.scene import Scene
from h3dnet.preprocess.head_pose import estimate_head_pose
from h3dnet.prior.prior import Anchors, load_prior
from h3dnet.rendering.images import raycast_mesh, shade_fragments, to_uint8

MAX_ATTEMPTS, SEARCH_VIEW_COUNT = 3, 24
IMAGE_SIZE = 176
TOLERANCE_MM = 6.0  # The mean anchor displacement per iteration at which the pose has converged.


def estimate_scan_pose(surface: Surface, anchors: Anchors) -> Array:
    """Return `scan_from_head`, from views on a sphere. The sphere is rotated randomly for each attempt."""
    low, high = np.percentile(surface.vertices, [0.5, 99.5], axis=0)
    centre, radius = (low + high) / 2, float(np.linalg.norm(high - low)) / 2
    indices = np.arange(SEARCH_VIEW_COUNT) + 0.5
    directions = angles_to_directions(137.508 * indices, np.degrees(np.arcsin(1 - 2 * indices / SEARCH_VIEW_COUNT)))
    search_cameras = Cameras.from_look_at(4 * directions, np.zeros(3), 2.4 * IMAGE_SIZE, IMAGE_SIZE)
    for rotation in Rotation.random(MAX_ATTEMPTS, rng=0).as_matrix() if radius else ():
        with suppress(FitError):
            cameras = search_cameras.apply_transform(make_similarity(rotation, centre, radius))
            return _refine_pose(surface, _estimate_from_renders(surface, cameras, anchors), anchors)
    raise FitError("No face was found on the scan.")


def _refine_pose(surface: Surface, scan_from_head: Array, anchors: Anchors) -> Array:
    """Re-estimate `scan_from_head` from frontal views of the current estimate until it converges."""
    target, points = np.array([0, 15.0, 50]), anchors.interpolate_yaw(0)[0]
    centres = target + 700 * angles_to_directions(np.array([-25.0, 0, 25]), np.zeros(3))
    cameras = Cameras.from_look_at(centres, target, 2.5 * IMAGE_SIZE, IMAGE_SIZE)
    for _ in range(4):
        previous = scan_from_head
        scan_from_head = _estimate_from_renders(surface, cameras.apply_transform(previous), anchors)
        displacements = transform_points(np.linalg.inv(previous) @ scan_from_head, points) - points
        if np.linalg.norm(displacements, axis=1).mean() < TOLERANCE_MM:
            return scan_from_head
    raise FitError("The head pose on the scan did not converge.")


def _estimate_from_renders(surface: Surface, cameras: Cameras, anchors: Anchors) -> Array:
    images, masks = [], []
    for view in range(len(cameras)):
        fragments = raycast_mesh(surface, cameras, view, (IMAGE_SIZE, IMAGE_SIZE))
        images.append(to_uint8(fragments.to_image(shade_fragments(surface, fragments, cameras, view))))
        masks.append(to_uint8(fragments.to_image(np.ones(len(fragments.pixels)))))
    return estimate_head_pose(Scene(images, masks, cameras, range(len(cameras))), anchors).world_from_head


def find_mesh_landmarks(mesh: trimesh.Trimesh) -> dict[str, Array]:
    """Return the mean head's landmarks, aligned with and projected onto `mesh`. The error is a few mm."""
    prior, surface = load_prior(), Surface(mesh.vertices, mesh.faces)
    try:
        mesh_from_head = estimate_scan_pose(surface, prior.anchors)
    except FitError as error:
        raise InputError("No face was found on the mesh: specify its landmarks with landmarks=FILE.") from error
    points = np.array([transform_points(mesh_from_head, point) for point in prior.landmarks.values()])
    return dict(zip(prior.landmarks, surface.find_closest_points(points)[0], strict=True))
