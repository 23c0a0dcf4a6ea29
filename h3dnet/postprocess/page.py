"""report.html: an interactive viewer of the head, and the status of each input image."""

import math
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import imageio.v3 as iio
import numpy as np
import scipy.ndimage
import torch
import trimesh

from h3dnet.errors import H3DNetError
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras, compute_yaws
from h3dnet.io.capture import ImageRecord
from h3dnet.io.pages import VIEWER_POLICY, format_html_page, format_image_tag
from h3dnet.postprocess.appearance import Appearance
from h3dnet.postprocess.exports import METRES_FROM_MM, transform_mesh
from h3dnet.rendering.images import CLAY_COLOUR, PREVIEW_SIZE, make_preview, to_uint8
from h3dnet.rendering.rasteriser import rasterise_silhouette
from h3dnet.runs.files import write_bytes
from h3dnet.runs.privacy import strip_directories

PAGE_FILE, SPLAT_RADIUS_MM = "report.html", 3.0
OUTLINE_RGB, ORANGE, BLUE = (0, 255, 120), np.array([0.85, 0.25, 0.02]), np.array([0.02, 0.25, 0.85])
EXPECTED_YAWS_DEG = {"the front": (-18, 18), "the subject's left": (20, 100), "the subject's right": (-100, -20)}


def build_viewer(mesh: trimesh.Trimesh, confidence: Array) -> str:
    """Return the viewer's HTML for `mesh`, which is textured, upright and in mm."""
    meshes: Any = {name: transform_mesh(mesh, METRES_FROM_MM) for name in ("textured", "plain", "confidence")}
    for name, colours in (("plain", 0.8 * CLAY_COLOUR), ("confidence", ORANGE + confidence[:, None] * (BLUE - ORANGE))):
        vertex_colours = to_uint8(colours + np.zeros((len(confidence), 1)))
        meshes[name].visual = trimesh.visual.ColorVisuals(vertex_colors=vertex_colours)
    scene = trimesh.Scene(meshes)
    scene.set_camera(distance=2.2e-3 * mesh.extents[1], center=scene.bounds.mean(axis=0), fov=(30, 30))
    controls = Path(__file__).with_name("viewer.html").read_text(encoding="utf-8")
    legend = "Drag to rotate, and scroll to zoom. In the confidence map, blue is measured and orange is from the prior."
    return f"{build_viewer_iframe(trimesh.exchange.gltf.export_glb(scene), controls)}\n<p>{legend}</p>"


def build_viewer_iframe(glb: bytes, controls: str) -> str:
    """Embed trimesh's three.js viewer. `glb` must contain a camera; `controls` may use the globals of stage.html."""
    stage = Path(__file__).with_name("stage.html").read_text(encoding="utf-8")
    with ZipFile(BytesIO(trimesh.resources.get_bytes("templates/viewer.zip"))) as archive:
        document = escape(archive.read("viewer.html.template").decode() + stage + controls)
    return f'''<iframe title="The head" srcdoc="{document.replace("$B64GLTF", b64encode(glb).decode())}"></iframe>'''


def build_head_page(viewer_html: str, size_note: str, records: Sequence[ImageRecord], appearance: Appearance) -> str:
    scene, cameras = appearance.views.observations.scene, appearance.views.get_uncropped_cameras()
    yaws, points = compute_yaws(cameras.centres.numpy()), appearance.points.cpu().double()
    sections = [viewer_html, f"<p>{escape(size_note)}</p>", "<h2>Input images, with masks and fitted outlines</h2>"]
    for side, (low, high) in EXPECTED_YAWS_DEG.items():
        if not any(low < yaw < high for yaw in yaws):
            sections.append(f"<p><strong>Add a view from {escape(side)}.</strong></p>")
    for record in records:
        if record.view is not None and record.preview is not None:
            index = scene.views.index(record.view)
            camera = cameras[[index]].scale_intrinsics(PREVIEW_SIZE / max(scene.images[index].shape))
            outlined = replace(record, preview=_draw_outline(record.preview, camera, points))
            sections.append(_format_figure(outlined, f", at {yaws[index]:.0f}°"))
        else:  # A rejected image may show another person, so blur it.
            blurred = None if record.preview is None else make_preview(record.preview)
            sections.append(_format_figure(replace(record, preview=blurred)))
    return format_html_page("Your head", sections, policy=VIEWER_POLICY)


def build_failure_page(error: H3DNetError) -> str:
    sections = [f"<p><strong>{escape(strip_directories(str(error)))}</strong></p>", "<h2>Input images, with masks</h2>"]
    return format_html_page("Reconstruction failed", [*sections, *map(_format_figure, error.image_records)])


def write_page(directory: Path, html: str) -> None:
    write_bytes(directory / PAGE_FILE, html.encode(errors="replace"))


def _format_figure(record: ImageRecord, suffix: str = "") -> str:
    status = " was rejected" if record.view is None else suffix
    caption = f"{escape(record.name)}{status}: <strong>{escape(record.problem_text or 'no problems found')}</strong>"
    if record.preview is None:
        return f"<p>{caption}</p>"
    jpeg = iio.imwrite("<bytes>", record.preview, extension=".jpg", quality=88)
    return f"<figure>{format_image_tag(jpeg, 'jpeg', record.name)}<figcaption>{caption}</figcaption></figure>"


def _draw_outline(background: ImageArray, camera: Cameras, points: torch.Tensor) -> ImageArray:
    pixels, depths = camera.project_points(points)
    radius = math.ceil(SPLAT_RADIUS_MM * float(camera.focals / depths.median()))
    mask = rasterise_silhouette(pixels[0], background.shape[1], len(background), radius).numpy()
    outline = mask ^ scipy.ndimage.binary_erosion(mask, border_value=1)
    return np.where(outline[..., None], OUTLINE_RGB, background).astype(np.uint8)
