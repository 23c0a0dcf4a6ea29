"""Write e6be1ab.tar.xz with that release's code: PYTHONPATH=CHECKOUT:CHECKOUT/examples python write_e6be1ab.py FILE.

Paths in the run settings are made relative. All inputs derive from the demo scene, which is synthetic.
"""

import json
import os
import shutil
import socket
import sys
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

import h3dnet
from h3dnet.cli.main import main
from h3dnet.fields.head import HeadNetwork, HeadSize
from h3dnet.methods import fitted
from h3dnet.prior.hairstyles import Hairstyles
from h3dnet.runs import records
from h3dnet.runs.run import Run
from h3dnet.training.pixel2mesh.examples import Cameras, Crops, Example
from h3dnet.workflows import prepare, pretrain, reconstruct

ARCHIVE, DEMO = Path(sys.argv[1]).resolve(), Path(h3dnet.__file__).parent / "demo"
POINTS = [[0, 4, 131], [60, 0, 0], [0, 90, 20], [-30, 30, 100]]  # In the head frame.
TINY_IDR = ["size.sdf.width=8", "size.sdf.depth=2", "size.sdf.frequencies=1", "size.colour_width=4", "size.features=2"]
TINY_PRETRAIN = ["network.code=2", "network.width=4", "network.depth=1", "network.frequencies=2", "train.heads=2"]
TINY_PRETRAIN += ["network.coarse_cell_mm=60", "network.fine_cell_mm=30", "data.scan_samples=1000"]


def serialise_relative(job):
    return json.loads(json.dumps(records.identifying(job)).replace(f"{Path.cwd()}/", "").replace(str(DEMO), "demo"))


def run_command(*arguments):
    with patch.object(sys, "argv", ["h3dnet", *arguments, "device=cpu"]), suppress(KeyboardInterrupt, SystemExit):
        main()
    return arguments


def interrupt_after(function):
    def call_and_interrupt(*arguments):
        function(*arguments)
        raise KeyboardInterrupt

    return call_and_interrupt


def write_tiny_prior():
    builtin, network = h3dnet.load_prior(), HeadNetwork(HeadSize(6, 4, 1, 2, 24.0, 12.0, expression=2, cover=2))
    nodes = network.requires_grad_(False).coarse.nodes()
    distances = builtin.network.coarse(nodes.view(-1, 3)).view(nodes.shape[:3]).clamp(-60, 60).round()
    network.coarse.coefficients.copy_(distances)
    network.modes.copy_((8 * torch.randn_like(network.modes)).round() / 256)
    anchors = builtin.anchors._make(values[[4] * 9].round() + 0.5 for values in builtin.anchors)
    hairstyles = Hairstyles(torch.randn(8, 2), torch.arange(8) % 2)
    replace(builtin, network=network, anchors=anchors, card={}, hairstyles=hairstyles).save(Path("prior.safetensors"))


def compute_expected(field):
    points = np.c_[POINTS, np.ones(len(POINTS))] @ field.mesh_from_head[:3].T
    return {"points": points.tolist(), "sdf": field.sdf(points).tolist()}


os.chdir(tempfile.mkdtemp())
socket.gethostname = lambda: "host"  # TensorBoard puts it in file names.
torch.manual_seed(0)
prepare.identifying = pretrain.identifying = reconstruct.identifying = serialise_relative
reconstruct.RANGES["cell_mm"] = (1, 20)
write_tiny_prior()
levels = [f"method.levels.{index}.cell_mm={cell}" for index, cell in enumerate([96, 72, 56, 40])]
options = ["prior=prior.safetensors", "steps=3", "cell_mm=12", "method.cut.cell_mm=40", *levels]
run_command("demo", "out=fast", "export=false", *options)
run_command(
    "demo",
    "out=bent",
    "export=false",
    "method/field=bent_head",
    "--config-dir",
    f"{DEMO.parents[1]}/examples/conf",
    *options,
)
expected = {name: compute_expected(h3dnet.load_run(name).field) for name in ("fast", "bent")}
expected["measurements"] = h3dnet.measure("fast")
expected["prior"] = (
    h3dnet.load_prior("prior.safetensors").network.distances(torch.tensor(POINTS).float(), torch.ones(6)).tolist()
)
shutil.move("bent/field.safetensors", "bent.safetensors")
shutil.rmtree("bent")

Path("photos").mkdir()
Image.open(DEMO / "image/img_0000.jpg").resize((256, 256)).save("photos/front.png")
Image.new("RGB", (256, 256)).save("photos/blank.png")
run_command("prepare", "input=photos", "out=prepared")
shutil.rmtree("photos")

commands, options = {}, ["export=false", "views=V1"]
for name in ("idr", "h3dnet", "pixel2mesh"):
    schedule = ["size=small", "steps=1", "cell_mm=8"] if name != "pixel2mesh" else []
    commands[name] = run_command("demo", f"out={name}", f"method={name}", *options, *schedule)
    for path in Path(name).rglob("*"):  # A finished run needs its outputs to exist, but they may have been edited.
        if path.is_file() and path.suffix != ".json":
            path.write_bytes(b"")
with patch.multiple(fitted, CHECKPOINT_SECONDS=-1):
    write_checkpoint, interrupt = fitted.write_checkpoint, interrupt_after(fitted.write_checkpoint)
    fitted.write_checkpoint = lambda path, step, state: (interrupt if step == 2 else write_checkpoint)(
        path, step, state
    )
    options += ["method=idr", "size=small", "steps=3", "cell_mm=8", *TINY_IDR]
    commands["interrupted_idr"] = run_command("demo", "out=interrupted_idr", *options)

Path("scans").mkdir()
for name in "abc":
    os.utime(shutil.copy(DEMO / "full_head.obj", f"scans/{name}.obj"), (0, 0))
with patch.object(Run, "publish_checkpoint", interrupt_after(Run.publish_checkpoint)):
    options = ["scans=scans", "steps=3", "train.checkpoint_every=2", *TINY_PRETRAIN]
    commands["interrupted_pretrain"] = run_command("pretrain", "out=interrupted_pretrain", *options)
shutil.rmtree("scans")

cameras = Cameras(torch.eye(3)[None], torch.eye(3)[None].clone(), torch.zeros(1, 3))
Example(Crops(torch.zeros(1, 5, 2, 2, dtype=torch.uint8), cameras), torch.ones(2, 7)).save(Path("example.safetensors"))
Path("expected.json").write_text(json.dumps(expected | {"commands": commands}))
with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
    for path in sorted(Path().iterdir()):
        archive.add(path)
shutil.rmtree(Path.cwd())
