"""Export a head as GLB, OBJ, STL and an HTML report, after its fit or from a stored run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trimesh

from h3dnet.errors import InputError
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import transform_points
from h3dnet.io import problems
from h3dnet.io.capture import ImageRecord
from h3dnet.io.scene import Scene
from h3dnet.methods.fast import Fast
from h3dnet.methods.method import FittedHead, load_method
from h3dnet.postprocess.atlas import Atlas
from h3dnet.postprocess.exports import ExportSettings, cut_at_neck, transform_mesh, write_exports
from h3dnet.postprocess.field import Field
from h3dnet.postprocess.meshing import MeshedHead, build_appearance, to_trimesh
from h3dnet.postprocess.page import build_head_page, build_viewer, write_page
from h3dnet.preprocess.head_pose import HeadPose
from h3dnet.preprocess.observations import Observations
from h3dnet.rendering.images import make_preview
from h3dnet.runs.devices import CPU, use_device
from h3dnet.runs.threads import use_thread_pool


@dataclass(frozen=True)
class Exporter:
    head: MeshedHead
    image_records: Sequence[ImageRecord]
    mm_from_head: Array
    confidence: Array
    """One value per sample point of `head.appearance`."""

    def write_files(self, directory: Path, size_note: str, head_id: str, settings: ExportSettings) -> None:
        views = self.head.appearance.views
        with use_device(views.device), use_thread_pool(views.device):
            surface = cut_at_neck(self.head) if settings.cut_at_neck else self.head.surface
            atlas = Atlas.from_surface(surface, settings.triangles, settings.texture_size)
            textured, nearest_indices = self.head.texture_baker.bake_texture(atlas)
        upright = transform_mesh(textured, self.mm_from_head)
        write_exports(directory, upright, to_trimesh(surface, self.mm_from_head), head_id)
        viewer_html = build_viewer(upright, self.confidence[nearest_indices])
        write_page(directory, build_head_page(viewer_html, size_note, self.image_records, self.head.appearance))


def get_fitted_cameras(field: Field, scene: Scene) -> Cameras:
    """Return the cameras in the mesh frame. Version 0.1.0 stored none, but used the calibration's frame."""
    if field.cameras:
        return field.cameras
    if scene.capture.cameras_guessed:
        raise InputError("This run was written by version 0.1.0, which did not store cameras: rerun reconstruct.")
    return scene.cameras


def restore_exporter(
    mesh: trimesh.Trimesh, field: Field, scene: Scene, mm_from_mesh: Array, record: Mapping[str, Any]
) -> Exporter:
    """Rebuild an Exporter from a stored head, the `scene` that it was fitted to, and its run.json `record`."""
    method, mesh_from_head = load_method("fast"), field.mesh_from_head
    assert isinstance(method, Fast)
    scene = replace(scene, cameras=get_fitted_cameras(field, scene))
    surface = Surface(transform_points(np.linalg.inv(mesh_from_head), mesh.vertices), mesh.faces)
    cell_mm = record["settings"]["cell_mm"]
    with use_device(CPU), use_thread_pool(CPU):
        observations = Observations.from_head_pose(scene, HeadPose(mesh_from_head, [], True))
        views = PosedViews.from_observations(observations, CPU, method.get_pixel_size(len(scene)))
        if field.motion_coefficients is not None:
            motion = method.motion_prior.create_motion(field.warp, torch.ones(len(scene), dtype=torch.bool), 0, False)
            views = views.replace_parameters(motion=replace(motion, coefficients=field.motion_coefficients))
        fitted = FittedHead(field.shape, views, {}, field.warp)
        appearance = build_appearance(fitted, surface, cell_mm)
        head = MeshedHead(fitted, surface, appearance, {}, {}, mesh_from_head, np.eye(4), cell_mm)
        confidence = np.asarray(mesh.vertex_attributes["confidence"])
        if len(appearance.points) > len(confidence):  # A coarse mesh has extra sample points after its vertices.
            confidence = np.r_[confidence, head.confidence[len(confidence) :]]
    return Exporter(head, _restore_image_records(scene, record), mm_from_mesh @ mesh_from_head, confidence)


def _restore_image_records(scene: Scene, record: Mapping[str, Any]) -> list[ImageRecord]:
    image_records, used_indices = [], iter(range(len(scene)))
    for entry in record.get("pictures") or [image_record.summary for image_record in scene.records]:
        image_record = ImageRecord(entry["name"], problems=[problems.get_problem(code) for code in entry["problems"]])
        if entry["used"]:
            index = next(used_indices)
            thumbnail = make_preview(scene.images[index], scene.masks[index])
            image_record = replace(image_record, view=scene.views[index], preview=thumbnail)
        image_records.append(image_record)
    return image_records
