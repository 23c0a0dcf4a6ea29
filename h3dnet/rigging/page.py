"""A rig's report.html, with expression sliders."""

import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from h3dnet.io.pages import VIEWER_POLICY, format_html_page
from h3dnet.postprocess.page import build_viewer_iframe
from h3dnet.rigging.gltf import GltfBuilder

SLIDERS = {
    "Blink": ["eyeBlinkLeft", "eyeBlinkRight"],
    "Look left": ["eyeLookOutLeft", "eyeLookInRight"],
    "Raise the brows": ["browInnerUp", "browOuterUpLeft", "browOuterUpRight"],
    "Smile": ["mouthSmileLeft", "mouthSmileRight", "cheekSquintLeft", "cheekSquintRight"],
    "Pucker": ["mouthPucker"],
    "Open the jaw": ["jawOpen"],
}


def build_rig_page(gltf: GltfBuilder, notes: Sequence[str]) -> str:
    """Return the page's HTML. Adds a camera node to `gltf` in place."""
    perspective = {"yfov": np.radians(25), "znear": 0.02, "zfar": 20}
    camera = gltf.add_entry("cameras", type="perspective", perspective=perspective)
    gltf.document["scenes"][0]["nodes"].append(gltf.add_entry("nodes", camera=camera, translation=[0, 0.02, 0.85]))
    template = Path(__file__).with_name("viewer.html").read_text(encoding="utf-8")
    viewer = build_viewer_iframe(gltf.to_bytes(), template.replace("$SLIDERS", json.dumps(SLIDERS)))
    paragraphs = (f"<p>{escape(note)}</p>" for note in ["Drag to turn, and scroll to zoom.", *notes])
    return format_html_page("Your rig", [viewer, *paragraphs], policy=VIEWER_POLICY)
