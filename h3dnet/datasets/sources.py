"""A scene's input images, with the view sets of its dataset."""

from dataclasses import replace
from pathlib import Path

from h3dnet.datasets import faw, h3ds
from h3dnet.io.input_source import InputSource, Source, open_input


def open_source(source: Source) -> InputSource:
    if not (isinstance(source, Path | str) and (scene := Path(source)).exists()):
        return open_input(source)
    if faw.parse_subject_id(scene):
        return InputSource(scene, video=faw.find_video(scene), yaws_deg=faw.PAPER_YAWS_DEG)
    inputs = open_input(scene)
    return replace(inputs, view_sets={**h3ds.read_official_view_sets(scene.absolute()), **inputs.view_sets})
