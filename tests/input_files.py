"""Writers that save the demo scene in the formats of other tools and phones."""

import json
import shutil

import av
import numpy as np
import pycolmap
from PIL import Image

from tests.shapes import DEMO_DIRECTORY


def write_colmap(scene, directory, model="PINHOLE", coefficients=(), binary=False):
    """Write `scene` with pycolmap, and distort its images with the COLMAP camera `model`."""
    (fx, _, cx), (_, fy, cy), _ = scene.cameras.intrinsics[0].tolist()
    focals = [fx] if "SIMPLE" in model or model.startswith("RADIAL") else [fx, fy]
    lens = pycolmap.Camera(
        camera_id=1, model=model, width=512, height=512, params=[*focals, cx + 0.5, cy + 0.5, *coefficients]
    )
    source = lens.cam_from_img(np.indices((512, 512))[::-1].reshape(2, -1).T + 0.5) * [fx, fy] + [cx, cy]
    columns, rows = source.round().clip(0, 511).astype(int).T.reshape(2, 512, 512)
    reconstruction = pycolmap.Reconstruction()
    reconstruction.add_camera_with_trivial_rig(lens)
    for name in ("images", "masks", "sparse/0"):
        (directory / name).mkdir(parents=True)
    for view, (rotation, centre) in enumerate(
        zip(scene.cameras.rotations.numpy(), scene.cameras.centres.numpy(), strict=True)
    ):
        Image.fromarray(scene.images[view][rows, columns]).save(directory / f"images/view {view}.png", compress_level=1)
        Image.fromarray(scene.masks[view][rows, columns]).save(directory / f"masks/view {view}.png.png")
        image = pycolmap.Image(name=f"view {view}.png", keypoints=np.ones((view, 2)), camera_id=1, image_id=view + 1)
        reconstruction.add_image_with_trivial_frame(image, pycolmap.Rigid3d(np.c_[rotation, -rotation @ centre]))
    (reconstruction.write_binary if binary else reconstruction.write_text)(directory / "sparse/0")
    return directory


def write_transforms(scene, directory):
    shutil.copytree(DEMO_DIRECTORY, directory, ignore=shutil.ignore_patterns("*.*[!g]", "regions"))
    (fx, _, cx), (_, fy, cy), _ = scene.cameras.intrinsics[0].tolist()
    frames = []
    for view, (rotation, centre) in enumerate(
        zip(scene.cameras.rotations.numpy(), scene.cameras.centres.numpy(), strict=True)
    ):
        right, down, forward = rotation
        pose = np.vstack([np.c_[right, -down, -forward, centre], [0, 0, 0, 1]])
        names = {"file_path": f"./image/img_000{view}.jpg", "fg_mask_path": f"mask/mask_000{view}.png"}
        frames.append(names | {"transform_matrix": pose.tolist()})
    content = {"fl_x": fx, "fl_y": fy, "cx": cx + 0.5, "cy": cy + 0.5, "w": 512, "h": 512, "frames": frames}
    (directory / "transforms.json").write_text(json.dumps(content, indent=1))
    return directory


def write_video(path, frames, rate=5, rotation=0, start=0, container_format="mov", configure=lambda stream: None):
    """Store `frames` rotated, with a display matrix that undoes `rotation`. `configure` can modify the stream."""
    with av.open(path, "w", format=container_format) as container:
        rotated = [np.ascontiguousarray(np.rot90(frame, -rotation // 90)) for frame in frames]
        stream = container.add_stream(
            "mpeg4", rate, height=rotated[0].shape[0], width=rotated[0].shape[1], bit_rate=20_000_000
        )
        stream.set_display_rotation(rotation)
        configure(stream)
        for index, pixels in enumerate(rotated):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = start * rate + index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_rgba_image(scene, view):
    return np.dstack([scene.images[view], scene.masks[view]])


def write_rgba_images(scene, directory, views=(0, 1, 2)):
    directory.mkdir(parents=True, exist_ok=True)
    for view in views:
        Image.fromarray(make_rgba_image(scene, view)).save(directory / f"{view}.png", compress_level=1)
    return directory


def transform_camera_archive(scene, transform):
    np.savez(scene / "cameras.npz", **transform(dict(np.load(scene / "cameras.npz"))))
