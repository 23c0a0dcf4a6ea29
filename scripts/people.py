"""Reconstruct a directory of people, and draw sheets of their heads from the front, side and back."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import h3dnet
from h3dnet.geometry.arrays import ImageArray
from h3dnet.geometry.surface import Surface
from h3dnet.io.meshes import read_mesh
from h3dnet.rendering.images import build_orbit_cameras, make_preview, raycast_mesh, shade_fragments, to_uint8
from h3dnet.runs.records import RUN_FILE, read_run

TILE_SIZE, MAX_INPUT_IMAGES, ROWS_PER_SHEET = 180, 4, 8
YAWS_DEG = (0.0, 90.0, 180.0)


def draw_inputs(run: Path) -> list[ImageArray]:
    if not (run / "scene").exists():
        return []
    scene = h3dnet.load_scene(run / "scene")
    previews = (Image.fromarray(make_preview(*view)) for view in zip(scene.images, scene.masks, strict=True))
    return [np.array(ImageOps.pad(image, (TILE_SIZE,) * 2, color="white")) for image in previews][:MAX_INPUT_IMAGES]


def render_head(run: Path) -> list[ImageArray]:
    """Render each yaw untextured, and then each with vertex colours."""
    if not (run / "mesh.ply").exists():
        return []
    mesh, cameras = read_mesh(run / "mesh.ply"), build_orbit_cameras(YAWS_DEG, TILE_SIZE, 460)
    surface, colours = Surface(mesh.vertices, mesh.faces), getattr(mesh.visual, "vertex_colors")[:, :3] / 255  # noqa: B009
    rasters = [raycast_mesh(surface, cameras, view, (TILE_SIZE,) * 2) for view in range(len(cameras))]
    plain = [
        raster.to_image(shade_fragments(surface, raster, cameras, view), 1.0) for view, raster in enumerate(rasters)
    ]
    coloured = [raster.to_image(raster.points.interpolate_values(colours), 1.0) for raster in rasters]
    return list(map(to_uint8, [*plain, *coloured]))


def draw_row(run: Path) -> Image.Image:
    row = Image.new("RGB", (TILE_SIZE * (MAX_INPUT_IMAGES + 2 * len(YAWS_DEG)), TILE_SIZE), "white")
    for first_column, images in ((0, render_head(run)), (2 * len(YAWS_DEG), draw_inputs(run))):
        for column, image in enumerate(images, first_column):
            row.paste(Image.fromarray(image), (TILE_SIZE * column, 0))
    record = read_run(run)
    labels = [Path(record["settings"]["scene"]).name, record.get("error", ""), *record.get("warnings", ())[:2]]
    ImageDraw.Draw(row).text((2, 2), "\n".join(filter(None, labels)), "red")
    return row


def write_sheets(runs: Sequence[Path], prefix: Path) -> None:
    for number, sheet_runs in enumerate(batched(runs, ROWS_PER_SHEET, strict=False), 1):
        Image.fromarray(np.vstack([np.asarray(draw_row(run)) for run in sheet_runs])).save(f"{prefix}-{number}.png")
        print(f"{prefix}-{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("people", type=Path, help="a directory with a subdirectory of images for each person")
    parser.add_argument("out", type=Path, help="receives the runs, and sheet-1.png and so on")
    parser.add_argument("options", nargs="*", help="passed to h3dnet reconstruct")
    arguments = parser.parse_args()
    command = [sys.executable, "-P", "-m", "h3dnet", "reconstruct", f"scene={arguments.people}", f"out={arguments.out}"]
    status = subprocess.run([*command, "export=false", *arguments.options], check=False).returncode
    write_sheets(sorted(path.parent for path in arguments.out.glob(f"*/{RUN_FILE}")), arguments.out / "sheet")
    sys.exit(status)


if __name__ == "__main__":
    main()
