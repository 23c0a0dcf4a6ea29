"""Print the IoU between the predictor's hair labels for colour images and for the same images in greyscale."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import h3dnet
from h3dnet.geometry.arrays import BoolMask, ImageArray
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.parts import Part
from h3dnet.predictors.dense import BUST_WINDOW, predict_window
from h3dnet.runs.devices import CPU


def label_hair(image: ImageArray, camera: Cameras) -> BoolMask:
    return (predict_window(image, camera, BUST_WINDOW, CPU).output.logits.argmax(dim=1) == Part.HAIR).numpy()


def compute_hair_iou(directory: Path) -> float:
    scene = h3dnet.load_scene(directory)
    greys = [np.array(Image.fromarray(image).convert("L").convert("RGB")) for image in scene.images]
    colour, grey = (
        np.stack([label_hair(image, scene.cameras[[view]]) for view, image in enumerate(images)])
        for images in (scene.images, greys)
    )
    return int((colour & grey).sum()) / max(int((colour | grey).sum()), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+", help="scenes that prepare made from uncalibrated images")
    ious = [compute_hair_iou(directory) for directory in parser.parse_args().scenes]
    print(f"Mean IoU {np.mean(ious):.3f}; by scene: {np.round(ious, 2).tolist()}")


if __name__ == "__main__":
    main()
