"""Head pose estimation in a scene with unknown origin, orientation and unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
import trimesh
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from h3dnet.errors import FitError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import MIN_PARALLAX_DEG, compute_orthogonal_projectors, compute_yaws, triangulate_rays
from h3dnet.geometry.head_frame import FACE_FRONT
from h3dnet.geometry.landmarks import UNITS_MM, infer_unit
from h3dnet.geometry.transforms import get_scale, make_similarity, transform_points
from h3dnet.io.checks import diagnose_calibration
from h3dnet.io.faces import Face
from h3dnet.io.scene import Scene
from h3dnet.predictors.detection import CONFIDENT_PRESENCE, MIN_SCORE, OPTIMAL_ZOOM, find_face
from h3dnet.predictors.landmarks import track_face
from h3dnet.preprocess.pnp import fit_unprojected_landmarks, solve_pnp
from h3dnet.prior.prior import Anchors
from h3dnet.runs.threads import parallel_map

MAX_INLIER_DEG = 30.0  # The maximum rotation between pose hypotheses of the same face.
MAX_YAW_DEG = 62.0
CONFIDENT_SCORE = 0.6
MAX_VIEWS = 7
SUBJECT_RADIUS_MM = 180.0
MAX_EXACT_RESIDUAL_MM, MAX_RESIDUAL_MM = 3.0, 20.0
"""Landmark residuals above which a calibration is approximate, and above which it is invalid, respectively."""


class LandmarkObservation(NamedTuple):
    """The world-space landmark rays of one view, and the corresponding anchor points on the canonical head."""

    view: int
    origin: Array
    directions: Array
    anchors: Array
    sigmas: Array


@dataclass(frozen=True)
class HeadPose:
    world_from_head: Array
    landmarks: Sequence[LandmarkObservation]
    scale_is_known: bool
    faces: Mapping[int, Face] = field(default_factory=dict)  # The inlier faces, by view ID.

    @property
    def max_residual_mm(self) -> float:
        """The maximum over views of the norm of the median ray-to-anchor residual."""
        medians = (np.median(_compute_residuals(view, self.world_from_head), axis=0) for view in self.landmarks)
        return float(max(map(np.linalg.norm, medians), default=0))

    def compute_view_directions(self, centres: Array) -> Array:
        """Return head-frame unit vectors from the head to the world-space camera `centres`."""
        return trimesh.unitize(transform_points(np.linalg.inv(self.world_from_head), centres))


class PoseHypothesis(NamedTuple):
    """The head pose estimated from a single view."""

    view: int
    directions: Array
    rotation: Rotation  # World from head.
    yaw_deg: float
    face: Face

    def is_consistent_with(self, other: "PoseHypothesis") -> bool:
        return bool((self.rotation.inv() * other.rotation).magnitude() < np.radians(MAX_INLIER_DEG))


def estimate_head_pose(scene: Scene, anchors: Anchors) -> HeadPose:
    """Estimate the similarity that aligns the `anchors` of the mean head with the face landmarks in `scene`."""
    if scene.faces is None:
        hypotheses, inliers = _detect_hypotheses(scene, anchors)
    else:
        faces = enumerate(map(scene.faces.get, scene.views))
        hypotheses = [_make_hypothesis(scene, view, face, anchors) for view, face in faces if face]
        inliers = _find_consensus_set(hypotheses)
    if not inliers:
        raise FitError(f"No face was found in views {list(scene.views)}: at least one must show both eyes.")
    head_pose = _fit_head_pose(scene, inliers, anchors)
    if not scene.capture.cameras_guessed:
        _validate_consensus(scene, hypotheses, inliers, head_pose)
    return replace(head_pose, faces={scene.views[inlier.view]: inlier.face for inlier in inliers})


def _detect_hypotheses(scene: Scene, anchors: Anchors) -> tuple[list[PoseHypothesis], list[PoseHypothesis]]:
    """Return all pose hypotheses, and their consensus set."""

    def detect_faces(turns: Sequence[int], zoom: float = 1.0) -> list[PoseHypothesis]:
        faces = parallel_map(lambda i: find_face(scene.images[i], scene.masks[i], turns, zoom), range(len(scene)))
        return [_make_hypothesis(scene, view, face, anchors) for view, face in enumerate(faces) if face]

    inliers = _find_consensus_set(hypotheses := detect_faces((0,)))
    if sum(inlier.face.score > CONFIDENT_SCORE for inlier in inliers) < 2:  # The cameras may be rolled.
        inliers = _find_consensus_set(hypotheses := detect_faces(range(4)))
    if not inliers:  # The face may fill the image.
        inliers = _find_consensus_set(hypotheses := detect_faces(range(4), OPTIMAL_ZOOM))
    if 0 < len(inliers) < MAX_VIEWS:
        tracked = _track_other_views(scene, _fit_head_pose(scene, inliers, anchors), inliers, anchors)
        inliers = _find_consensus_set([*inliers, *tracked])
    return hypotheses, inliers


def _validate_consensus(
    scene: Scene, hypotheses: Sequence[PoseHypothesis], inliers: Sequence[PoseHypothesis], head_pose: HeadPose
) -> None:
    """Raise FitError for two or more confident outliers. One may be a mirrored image, which the fit rejects."""
    face_position, outliers = transform_points(head_pose.world_from_head, FACE_FRONT[None])[0], []
    for hypothesis in hypotheses:
        offset = face_position - scene.cameras.centres[hypothesis.view].numpy()
        residual = np.cross(offset, hypothesis.directions.mean(axis=0))
        is_subject = np.linalg.norm(residual) < SUBJECT_RADIUS_MM * get_scale(head_pose.world_from_head)
        is_confident = hypothesis.face.score > CONFIDENT_SCORE and hypothesis.face.presence > CONFIDENT_PRESENCE
        if is_subject and is_confident and not any(hypothesis.is_consistent_with(inlier) for inlier in inliers):
            outliers.append(hypothesis)
    if len(outliers) > 1:
        suspects = sorted(scene.views[suspect.view] for suspect in [*outliers, *(inliers if len(inliers) < 2 else ())])
        names = ", ".join(scene.capture.get_record(view).name for view in suspects)
        raise FitError(f"The cameras do not agree on the face orientation ({names}): they may be swapped.")


def _track_other_views(
    scene: Scene, head_pose: HeadPose, inliers: Sequence[PoseHypothesis], anchors: Anchors
) -> list[PoseHypothesis]:
    """Return hypotheses for the views outside `inliers` in which `head_pose` predicts a visible face."""
    hypotheses, inlier_views = [], {inlier.view for inlier in inliers}
    for view, (x, y, z) in enumerate(head_pose.compute_view_directions(scene.cameras.centres.numpy())):
        if np.degrees(np.arctan2(np.hypot(x, y), z)) < MAX_YAW_DEG and view not in inlier_views:
            head_points = anchors.interpolate_yaw(np.degrees(np.arctan2(x, z)))[0]
            points = transform_points(head_pose.world_from_head, head_points)
            expected = scene.cameras[[view]].project_points(torch.from_numpy(points))[0][0].numpy()
            if face := track_face(scene.images[view], scene.masks[view], Face(expected, MIN_SCORE, 0)):
                hypotheses.append(_make_hypothesis(scene, view, face, anchors))
    return hypotheses


def _fit_head_pose(scene: Scene, inliers: Sequence[PoseHypothesis], anchors: Anchors) -> HeadPose:
    centres = scene.cameras.centres.numpy()[[inlier.view for inlier in inliers]]
    rotation = Rotation.concatenate([inlier.rotation for inlier in inliers]).mean()

    def build_observations(yaws: Sequence[float]) -> list[LandmarkObservation]:
        return [
            LandmarkObservation(inlier.view, centre, inlier.directions, *anchors.interpolate_yaw(yaw))
            for inlier, centre, yaw in zip(inliers, centres, yaws, strict=True)
        ]

    axes = trimesh.unitize([inlier.directions.mean(axis=0) for inlier in inliers])
    yaws = [inlier.yaw_deg for inlier in inliers]
    if (axes @ axes.T).min() > np.cos(np.radians(MIN_PARALLAX_DEG)):
        return _fit_without_parallax(scene, inliers[0], build_observations(yaws), anchors)
    for _ in range(2):  # The landmark model underestimates yaw, so reselect the anchors with the triangulated yaws.
        world_from_head = _fit_similarity_to_rays(build_observations(yaws), rotation)
        yaws = compute_yaws(transform_points(np.linalg.inv(world_from_head), centres)).tolist()
    order = [index for index in np.argsort(yaws) if abs(yaws[index]) <= max(MAX_YAW_DEG, np.sort(np.abs(yaws))[1])]
    ranks = np.unique(np.linspace(0, len(order) - 1, MAX_VIEWS).round().astype(int))
    observations = [build_observations(yaws)[order[rank]] for rank in ranks]
    world_from_head = _fit_similarity_to_rays(observations, rotation)
    residuals = {scene.views[rays.view]: _compute_residuals(rays, world_from_head) for rays in observations}
    errors_mm = {view: np.median(np.linalg.norm(vectors, axis=1)) for view, vectors in residuals.items()}
    head_pose = HeadPose(world_from_head, observations, scale_is_known=True)
    cause = "" if scene.capture.records else diagnose_calibration(scene.cameras, scene.masks)  # Not valid for crops.
    is_suspect = cause and head_pose.max_residual_mm > MAX_EXACT_RESIDUAL_MM
    if np.median([*errors_mm.values()]) > MAX_RESIDUAL_MM or is_suspect:
        view = max(errors_mm, key=errors_mm.__getitem__)
        cause = f"view {view} has a landmark residual of {errors_mm[view]:.0f} mm{cause}"
        raise FitError(f"The cameras do not agree on the face position: {cause}.")
    return head_pose


def _make_hypothesis(scene: Scene, view: int, face: Face, anchors: Anchors) -> PoseHypothesis:
    directions = scene.cameras.generate_rays(view, torch.from_numpy(face.points[:, :2])).directions.numpy()
    rays_from_head = fit_unprojected_landmarks(face, directions, scene.cameras.focals[view].item(), anchors)
    rotation = Rotation.from_matrix(rays_from_head[:3, :3] / np.linalg.norm(rays_from_head[:3, 0]))
    x, _, z = np.linalg.inv(rays_from_head)[:3, 3]  # The camera centre in the head frame.
    return PoseHypothesis(view, directions, rotation, float(np.degrees(np.arctan2(x, z))), face)


def _find_consensus_set(hypotheses: Sequence[PoseHypothesis]) -> list[PoseHypothesis]:
    """Return the highest-scoring group of hypotheses with consistent rotations, by descending detection score."""
    groups = [list(filter(pose.is_consistent_with, hypotheses)) for pose in hypotheses]
    consensus = max(groups, key=lambda group: sum(pose.face.score**2 for pose in group), default=[])
    return sorted(consensus, key=lambda pose: -pose.face.score)


def _compute_residuals(observation: LandmarkObservation, world_from_head: Array) -> Array:
    """Return the residual in mm between each ray and its anchor, as the cross product with the ray direction."""
    offsets = transform_points(world_from_head, observation.anchors) - observation.origin
    return np.cross(offsets, observation.directions) / get_scale(world_from_head)


def _fit_similarity_to_rays(observations: Sequence[LandmarkObservation], rotation: Rotation) -> Array:
    """Return the `world_from_head` that minimises anchor-to-ray distances, starting from the initial `rotation`."""
    origins = np.concatenate([np.broadcast_to(view.origin, view.anchors.shape) for view in observations])
    directions, anchors, sigmas = (np.concatenate(arrays) for arrays in list(zip(*observations, strict=True))[2:])
    projectors = compute_orthogonal_projectors(directions) / sigmas[:, None, None]
    design = np.concatenate([projectors, projectors @ rotation.apply(anchors)[..., None]], axis=2).reshape(-1, 4)
    *translation, scale = np.linalg.lstsq(design, (projectors @ origins[..., None]).ravel(), rcond=None)[0]
    if scale <= 0 or ((translation - origins) * directions).sum(axis=1).min() <= 0:
        raise FitError("The face is behind the cameras: use OpenCV's axes (+Y down, +Z forward), not OpenGL's.")
    initial = make_similarity(rotation.as_matrix(), np.array(translation), scale)
    origins, directions = transform_points(np.linalg.inv(initial), origins), rotation.inv().apply(directions)
    projectors = compute_orthogonal_projectors(directions) / sigmas[:, None, None]

    def to_similarity(pose: Array) -> Array:
        return make_similarity(Rotation.from_rotvec(pose[:3]).as_matrix(), 100 * pose[3:6], np.exp(pose[6]))

    def compute_residuals(pose: Array) -> Array:
        return np.einsum("nij,nj->ni", projectors, transform_points(to_similarity(pose), anchors) - origins).ravel()

    return initial @ to_similarity(least_squares(compute_residuals, np.zeros(7), loss="soft_l1", ftol=1e-5).x)


def _fit_without_parallax(
    scene: Scene, hypothesis: PoseHypothesis, observations: Sequence[LandmarkObservation], anchors: Anchors
) -> HeadPose:
    """Estimate the pose without face parallax. The distance is from the mask centroids, else from `scene.focus`."""
    centres, camera = scene.cameras.centres.numpy(), scene.cameras[[hypothesis.view]]
    origin = centres[hypothesis.view]
    pnp_camera = solve_pnp(hypothesis.face, camera.intrinsics[0].numpy(), anchors)
    rotation = (camera.rotations[0].T @ pnp_camera.rotations[0]).numpy()
    to_head = -rotation @ pnp_camera.centres[0].numpy()
    pixels = [torch.from_numpy(np.argwhere(mask > 127).mean(axis=0)[None, ::-1].copy()) for mask in scene.masks]
    axes = [scene.cameras.generate_rays(view, pixel).directions.numpy() for view, pixel in enumerate(pixels)]
    centroid, scale = triangulate_rays(centres, np.concatenate(axes)), 1.0
    if centroid is not None:
        scale = (centroid - origin) @ to_head / (to_head @ to_head)
        if scale <= 0:
            raise FitError("The views do not agree on the head position: check the cameras.")
    elif scene.focus is not None and (estimate := (scene.focus - origin) @ to_head / (to_head @ to_head)) > 0:
        scale = 1 / UNITS_MM.get(infer_unit(1 / estimate) or "", 1 / estimate)
    return HeadPose(make_similarity(rotation, origin + scale * to_head, scale), observations, centroid is not None)
