"""The result of a reconstruction, and its serialisation."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from torch import Tensor

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.landmarks import HEAD_SIZE_MARGIN, fit_head_frame
from h3dnet.geometry.transforms import get_scale
from h3dnet.io.capture import ImageRecord
from h3dnet.io.problems import NO_PARALLAX
from h3dnet.io.saved_head import HEAD_FILES, SKIN_FILE, SavedHead
from h3dnet.io.source_images import SourceImages
from h3dnet.postprocess.exports import MESH_FILES, ExportSettings
from h3dnet.postprocess.field import Field
from h3dnet.postprocess.measurements import transform_landmarks
from h3dnet.postprocess.meshing import MeshedHead, to_trimesh
from h3dnet.postprocess.page import PAGE_FILE
from h3dnet.postprocess.sizes import ScaleReference, estimate_metric_size
from h3dnet.rendering.images import to_uint8
from h3dnet.runs.files import to_path, write_bytes, write_json
from h3dnet.runs.provenance import HEAD_ID_LENGTH, LANDMARKS_FILE, MESH_FILE, stamp_ply, write_head_outputs
from h3dnet.runs.settings import parse_config
from h3dnet.runs.threads import Task
from h3dnet.workflows.exporter import Exporter, restore_exporter

EXPORTED = (*MESH_FILES, PAGE_FILE)


@dataclasses.dataclass(frozen=True)
class Reconstruction:
    """A head in the scene's world frame and units, or upright and in mm if the scene has no world frame."""

    mesh: trimesh.Trimesh
    """Watertight, with vertex colours and the vertex attributes `confidence` and, for a head, `part`."""
    landmarks: Mapping[str, Array]
    field: Field = dataclasses.field(repr=False)
    views: Sequence[int]
    """The view numbers used in the fit."""
    pictures: list[dict[str, Any]]
    """The status of every input image, as listed in run.json."""
    warnings: Sequence[str]
    size_note: str
    """A description of the source and the accuracy of the metric scale."""
    size_source: str
    """calibration, card, pupils, measurement or unknown."""
    size_margin: float
    """The relative uncertainty of the metric scale."""
    mm_from_mesh: Array
    """The transform from the mesh frame to the export frame."""
    head_id: str
    """Identifies this result in its files, and in its rigs, measurements and exports."""
    skin: trimesh.Trimesh | None = None
    """The head without hair or clothing, if the field models the skin under them."""
    solver_summary: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """For each stage of the fit: its step counts, costs and reason for termination."""
    _exporter: Exporter | None = dataclasses.field(default=None, repr=False)
    source_images: SourceImages = dataclasses.field(default_factory=SourceImages, repr=False)

    def sdf[Values: (Array, Tensor)](self, points: Values) -> Values:
        """Return signed distances, negative inside, in the mesh's frame and unit."""
        return self.field.sdf(points)

    @property
    def cameras(self) -> Cameras | None:
        return self.field.cameras

    @property
    def problems(self) -> list[str]:
        """The problem codes that apply to the entire capture."""
        return [NO_PARALLAX.code] if any(NO_PARALLAX.code in record["problems"] for record in self.pictures) else []

    @property
    def metadata(self) -> dict[str, Any]:
        """The entries that run.json stores for this head."""
        inputs = {"views": self.views, "pictures": self.pictures, "problems": self.problems}
        size = {"size": self.size_note, "size_source": self.size_source, "size_margin": round(self.size_margin, 4)}
        fit = {"mm_from_mesh": self.mm_from_mesh.tolist(), "solver": self.solver_summary, "warnings": self.warnings}
        return {**inputs, **size, **fit}

    def save(self, folder: Path | str) -> None:
        """Write mesh.ply, skin.ply, landmarks.json and field.safetensors."""
        directory = to_path(folder, "folder")
        with write_head_outputs(directory, HEAD_FILES, self.head_id, related_outputs=EXPORTED) as staged:
            self.stage_mesh(staged)

    def export(self, folder: Path | str, **settings: Any) -> None:
        """Write head.glb, head.obj, head.stl and report.html. `settings`: triangles, texture_size, cut_at_neck."""
        export_settings = parse_config(ExportSettings, settings)
        with write_head_outputs(to_path(folder, "folder"), EXPORTED, self.head_id) as staged:
            self.stage_exports(staged, export_settings)

    def stage_mesh(self, directory: Path) -> None:
        write_json(directory / LANDMARKS_FILE, {name: point.tolist() for name, point in self.landmarks.items()})
        for name, mesh in ((MESH_FILE, self.mesh), (SKIN_FILE, self.skin)):
            if mesh:
                write_bytes(directory / name, stamp_ply(trimesh.exchange.ply.export_ply(mesh), self.head_id))
        self.field.save(directory, self.metadata | {"head": self.head_id})

    def stage_exports(self, directory: Path, settings: ExportSettings) -> None:
        (self._exporter or self._restore_exporter()).write_files(directory, self.size_note, self.head_id, settings)

    def _restore_exporter(self) -> Exporter:
        if not (scene := self.source_images.load_views(self.views)):
            raise InputError(
                "Texturing requires the input images of this head, but they were not saved with it, or have been "
                "moved or changed: restore them, or call export on the return value of reconstruct."
            )
        return restore_exporter(self.mesh, self.field, scene, self.mm_from_mesh, self.source_images.record)


def build_reconstruction(
    head: MeshedHead, records: Sequence[ImageRecord], reference: ScaleReference, warnings: Sequence[str]
) -> Reconstruction:
    fitted, upright, size = head.fitted, head.upright_from_head, estimate_metric_size(head, reference)
    scene, vertex_count = fitted.views.observations.scene, len(head.surface.vertices)
    mm_from_head = np.diag([*[size.mm_per_head_unit / get_scale(upright)] * 3, 1]) @ upright
    frame = head.world_from_head if scene.capture.has_world else mm_from_head
    baker, skin_task = head.texture_baker, Task(lambda: head.skin)
    colours = to_uint8(baker.bake_vertex_colours()[:vertex_count].cpu().numpy())
    attributes: dict[str, np.ndarray] = {"confidence": head.confidence[:vertex_count]}
    if head.landmarks:
        attributes["part"] = head.part_labels[:vertex_count]
    mesh = to_trimesh(head.surface, frame, vertex_colors=colours, vertex_attributes=attributes)
    skin = to_trimesh(skin_surface, frame) if (skin_surface := skin_task.get_result()) else None
    cameras = fitted.views.get_uncropped_cameras().apply_transform(frame)
    motion_coefficients = fitted.views.motion.coefficients if fitted.views.motion else None
    field = Field(fitted.shape, fitted.warp or fitted.shape, frame, cameras, head.contours, motion_coefficients)
    landmarks = transform_landmarks(frame, head.landmarks)
    inputs = mesh, landmarks, field, list(scene.views), [record.summary for record in records], warnings
    scale = size.note, size.source, size.margin, mm_from_head @ np.linalg.inv(frame)
    content = b"".join([mesh.vertices.tobytes(), colours.tobytes(), mm_from_head.tobytes(), size.note.encode()])
    head_id = hashlib.sha256(content).hexdigest()[:HEAD_ID_LENGTH]
    exporter = Exporter(head, records, mm_from_head, head.confidence)
    return Reconstruction(*(*inputs, *scale), head_id, skin, fitted.solver_summary, exporter)


def load_run(folder: Path | str) -> Reconstruction:
    """Load the output of `reconstruct` or `save`. Version 0.1.0 stored no field, so it is derived from the mesh."""
    return restore_reconstruction(SavedHead.from_directory(directory := to_path(folder, "folder")), directory)


def restore_reconstruction(saved: SavedHead, directory: Path) -> Reconstruction:
    mesh, landmarks, metadata = saved.mesh, saved.landmarks, saved.metadata
    views, statuses, warnings = (metadata.get(name, []) for name in ("views", "pictures", "warnings"))
    if saved.has_field:
        field = Field.load(directory, mesh)
    else:
        field = Field.from_mesh(mesh, np.linalg.inv(fit_head_frame(landmarks)) if landmarks else np.eye(4))
        warnings = [*warnings, "This run stored no field, so sdf returns the signed distance to its mesh."]
    margin, images = metadata.get("size_margin", HEAD_SIZE_MARGIN), SourceImages(directory.resolve(), saved.record)
    scale = metadata.get("size", ""), metadata.get("size_source", "unknown"), margin, saved.mm_from_mesh
    head = Reconstruction(mesh, landmarks, field, views, statuses, warnings, *scale, saved.head_id, saved.skin)
    return dataclasses.replace(head, solver_summary=metadata.get("solver", {}), source_images=images)
