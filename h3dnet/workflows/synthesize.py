"""Render a scan as a scene with ground truth."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh

from h3dnet.datasets import ground_truth
from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras, angles_to_directions
from h3dnet.geometry.landmarks import Landmarks, estimate_mm_per_unit, fit_head_frame
from h3dnet.geometry.surface import Surface, SurfacePoints
from h3dnet.geometry.transforms import make_similarity
from h3dnet.io.cues import DEPTH, NORMAL
from h3dnet.io.layout import VIEWS_FILE
from h3dnet.io.meshes import read_mesh, to_mesh
from h3dnet.io.scene import SCENE_FILES, Scene, write_cues, write_scene
from h3dnet.io.view_sets import YAWS_DEG, find_nearest_views
from h3dnet.preprocess.scan_alignment import find_mesh_landmarks
from h3dnet.rendering.images import build_orbit_cameras
from h3dnet.runs.files import hash_file, to_path, write_json
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.ownership import write_new_scene
from h3dnet.runs.records import serialise_job
from h3dnet.runs.run import Run
from h3dnet.runs.settings import validate_ranges
from h3dnet.synthetic.colouring import LIGHT_SKIN, sample_skin_noise
from h3dnet.synthetic.renderer import Lighting, MeshRenderer, build_mesh_albedo, render_cues

OUTPUTS = (*SCENE_FILES, ground_truth.SCAN_FILE, "landmarks.txt", "regions/*.txt")
TARGET = np.array([0, -20.0, 20])
DISTANCE_MM, FRAME_MM, PITCH_SPREAD_DEG = 800.0, 430.0, 6.0
RANGES = {"views": (1, 1000), "pixels": (64, 4096)}


def synthesize(
    mesh: trimesh.Trimesh | Path | str,
    folder: Path | str,
    landmarks: Landmarks | None = None,
    *,
    views: int = 32,
    pixels: int = 512,
    seed: int = 0,
    light: str = "camera",
    cues: Sequence[str] = (),
) -> None:
    """Render a head from all around into a new scene directory. The scene is in the mesh's frame, scaled to mm."""
    mesh, landmarks = to_mesh(mesh, textured=True), ground_truth.validate_landmarks_type(landmarks)
    with write_new_scene(to_path(folder, "folder"), OUTPUTS) as staged:
        _render_mesh(mesh, staged, landmarks, RenderSettings(views, pixels, seed, light, cues), RunLogger())


class RenderSettings(NamedTuple):
    views: int
    pixels: int
    seed: int
    light: str = "camera"
    cues: Sequence[str] = ()


def _render_mesh(
    mesh: trimesh.Trimesh, directory: Path, landmarks: Landmarks | None, settings: RenderSettings, logger: RunLogger
) -> None:
    validate_ranges(RANGES, views=settings.views, pixels=settings.pixels)
    if settings.light not in ("camera", "room"):
        raise InputError(f"light={settings.light} is unknown: use camera or room.")
    if not isinstance(settings.cues, list | tuple) or any(name not in (NORMAL, DEPTH) for name in settings.cues):
        raise InputError(f"cues={settings.cues} is invalid: use a list of {NORMAL}, {DEPTH} or both.")
    landmarks = landmarks or find_mesh_landmarks(mesh)
    unit = estimate_mm_per_unit(landmarks)
    landmarks = {name: unit * np.asarray(point) for name, point in landmarks.items()}
    surface = Surface(unit * mesh.vertices, mesh.faces)

    def compute_skin_albedo(points: SurfacePoints) -> Array:
        rng = np.random.default_rng(settings.seed)
        return LIGHT_SKIN * sample_skin_noise(points.interpolate_values(surface.vertices), rng)

    front_camera = build_orbit_cameras([0.0], 1).apply_transform(np.linalg.inv(fit_head_frame(landmarks)))
    lighting = Lighting(axes=front_camera.rotations[0].numpy() if settings.light == "room" else None)
    renderers = [MeshRenderer(surface, build_mesh_albedo(mesh) or compute_skin_albedo, lighting)] * settings.views
    render_scene(surface, landmarks, logger.track_progress(renderers, "Rendering"), directory, settings)


def render_scene(
    scan: Surface, landmarks: Landmarks, renderers: Iterable[MeshRenderer], directory: Path, settings: RenderSettings
) -> None:
    """Render and write a scene. `renderers` has one element per view, so that the subject can move between views."""
    views, pixels, rng = settings.views, settings.pixels, np.random.default_rng(settings.seed)
    world_from_head = np.linalg.inv(fit_head_frame(landmarks))
    yaws = np.array(YAWS_DEG.get(views, 360 * np.arange(views) / views))
    directions = angles_to_directions(yaws, rng.normal(0, PITCH_SPREAD_DEG, views))
    centres, focal = TARGET + DISTANCE_MM * directions, pixels * DISTANCE_MM / FRAME_MM
    cameras = Cameras.from_look_at(centres, TARGET, focal, pixels).apply_transform(world_from_head)
    view_renderers = zip(range(views), renderers, strict=False)
    renders = [renderer.render_view(cameras, view, pixels, rng) for view, renderer in view_renderers]
    scene = Scene([image for image, _ in renders], [mask for _, mask in renders], cameras, range(views))
    write_scene(scene, directory, world_from_head @ make_similarity(np.eye(3), TARGET, FRAME_MM * 0.7))
    view_sets = {count: find_nearest_views(directions, count) for count in YAWS_DEG if count <= views}
    write_json(directory / VIEWS_FILE, view_sets)
    welded = trimesh.Trimesh(scan.vertices, scan.faces)  # Merges the duplicate vertices on texture seams.
    ground_truth.write_ground_truth(ground_truth.GroundTruth.from_landmarks(welded, landmarks), directory)
    surface = Surface(welded.vertices, welded.faces)
    for view in range(views if settings.cues else 0):
        maps = render_cues(surface, cameras, view, (pixels, pixels))
        write_cues({name: [maps[name]] for name in settings.cues}, [view], directory)


@dataclass
class SynthesizeJob:
    mesh: Path
    landmarks: Path | None
    out: Path
    views: int
    pixels: int
    seed: int
    light: str
    overwrite: bool
    cues: list[str] = field(default_factory=list)


def run_synthesize(job: SynthesizeJob) -> str:
    mesh = read_mesh(job.mesh, textured=True)
    landmarks = ground_truth.read_landmarks(job.landmarks, read_mesh(job.mesh)) if job.landmarks else None
    sources = {"mesh": job.mesh} | ({"landmarks": job.landmarks} if job.landmarks else {})
    inputs = {name: hash_file(path) for name, path in sources.items()}
    run = Run(job.out, "synthesize", serialise_job(job), inputs, OUTPUTS)
    with run.acquire_lock(job.overwrite, list(sources.values())):
        if run.is_finished:
            return f"Already finished: {job.out}"
        with run.stage_outputs() as staged:
            settings = RenderSettings(job.views, job.pixels, job.seed, job.light, job.cues)
            _render_mesh(mesh, staged, landmarks, settings, RunLogger(progress=True))
            run.commit_outputs(staged)
    return f"Rendered {job.views} views: {job.out}"
