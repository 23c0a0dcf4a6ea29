"""The command table and help text. Imports no heavy modules, so that --help starts quickly."""

from typing import NamedTuple


class Command(NamedTuple):
    usage: str
    summary: str
    module: str
    """A module of h3dnet.workflows that defines the dataclass <Module>Job and the function run_<module>."""


COMMANDS = {
    "demo": Command("[out=DIR]", "Reconstruct the built-in synthetic head.", "reconstruct"),
    "reconstruct": Command(
        "scene=PHOTOS|VIDEO|SCENE out=DIR [views=V3] [method=fast|pixel2mesh|h3dnet|idr]\n"
        "    [unit=mm|card=PHOTO|pupils_mm=N|known_mm.NAME=N] [export=true] [triangles=N] [texture_size=N]\n"
        "    [cut_at_neck=true] [size=small] [prior=FILE] [steps=N] [seed=N] [device=cpu|cuda] [--config-dir DIR]",
        "Fit a head to images. A directory of scenes runs a sweep, as does -m with a list such as views=V3,V8.",
        "reconstruct",
    ),
    "rig": Command(
        "run=DIR [out=DIR] [texture_size=N]", "Add a fixed topology, bones and ARKit's 52 morph targets.", "rig"
    ),
    "measure": Command("run=DIR [out=DIR]", "Measure one or more heads in mm, with uncertainties.", "measure"),
    "prepare": Command(
        "input=PHOTOS|VIDEO|COLMAP|transforms.json out=DIR", "Create a scene with masks and cameras.", "prepare"
    ),
    "evaluate": Command(
        "scene=DIR mesh=FILE out=DIR [landmarks=FILE] [label=NAME views=V3]",
        "Score a mesh against a scene's scan.",
        "evaluate",
    ),
    "report": Command("runs=DIR [out=DIR]", "Create tables, plots and heat maps from runs.", "report"),
    "synthesize": Command(
        "mesh=FILE out=DIR [landmarks=FILE] [views=32] [pixels=512]",
        "Render a scan as a scene with ground truth.",
        "synthesize",
    ),
    "pretrain": Command(
        "facekit=DIR|scans=DIR|meshes=DIR out=DIR [model=fast|h3dnet|pixel2mesh] [steps=N]",
        "Train a prior or Pixel2Mesh on generated subjects or your own meshes.",
        "pretrain",
    ),
}

FOOTER = """Example:
  h3dnet reconstruct scene=clip.mov out=me

A finished run is skipped, and other results are replaced only with overwrite=true. User files are never replaced.
--cfg job lists every setting of a command, and --traceback prints the stack trace of an error."""


def format_help(command_names: list[str]) -> str:
    entries = (f"h3dnet {name} {COMMANDS[name].usage}\n    {COMMANDS[name].summary}\n" for name in command_names)
    return "\n".join([*entries, FOOTER])
