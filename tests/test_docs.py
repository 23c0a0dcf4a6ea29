import re
import shlex
import tomllib
from pathlib import Path

import hydra
import pytest

from h3dnet.cli.commands import COMMANDS
from h3dnet.runs.resources import PACKAGE

ROOT = PACKAGE.parent
PAGES = [ROOT / "README.md", ROOT / "priors/README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_python_example_runs(tmp_path, monkeypatch, capsys):
    (tmp_path / "h3dnet").symlink_to(PACKAGE)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL)[1], {})
    assert float(capsys.readouterr().out) < 1
    assert (tmp_path / "runs/quick/mesh.ply").exists()


def test_extending_guide_runs_and_matches_example_sources(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(
        r"```(?:python|yaml)\n(.*?)```", Path("docs/extending.md").read_text(encoding="utf-8"), re.DOTALL
    )
    exec(blocks[0], names := {})
    assert type(names["head"].field.shape).__name__ == "BentHead"
    files = [path.read_text() for suffix in ("py", "yaml") for path in Path("examples").rglob(f"*.{suffix}")]
    assert all(any(block in text for text in files) for block in blocks[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_and_commands_parse(page, cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = page.read_text(encoding="utf-8")
    assert all((page.parent / target).exists() for target in re.findall(r"\]\((?!http)([^)#]+)", text))
    for target, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)", text):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (target or page.name)).read_text(encoding="utf-8"), re.MULTILINE
        )
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for line in re.findall(rf"^(?:h3dnet|scripts/run) ((?:{'|'.join(COMMANDS)}) .*)", text, re.MULTILINE):
        arguments = shlex.split(line, comments=True)
        assert cli(*(re.sub(",.*", "", argument) for argument in arguments), "--cfg", "job")


def test_slurm_example_requests_gpu_cpus_and_memory():
    (line,) = re.findall(
        r"`(hydra/launcher=submitit_slurm[^`]*)`", (ROOT / "docs/evaluation.md").read_text(encoding="utf-8")
    )
    with hydra.initialize_config_dir(str(ROOT / "conf")):
        launcher = hydra.compose("reconstruct", line.split(), return_hydra_config=True).hydra.launcher
    assert min(launcher.gpus_per_node, launcher.cpus_per_task - 1, launcher.mem_gb - 3) >= 1


def test_readme_install_commands_use_declared_extras():
    text, project = (
        (ROOT / "README.md").read_text(encoding="utf-8"),
        tomllib.loads((ROOT / "pyproject.toml").read_text()),
    )
    extras = re.findall(r"pip install .*\.\[(\w+)\]", text)
    assert len(extras) >= 2
    assert set(extras) <= project["project"]["optional-dependencies"].keys()
    assert "download.pytorch.org/whl/cpu" in text
    assert r".venv\Scripts" in text


def test_docs_never_install_package_from_index():
    texts = (path.read_text(encoding="utf-8") for path in [*PAGES, ROOT / "CHANGELOG.md", *PACKAGE.rglob("*.py")])
    assert not any(re.search(r"pip install\W+h3dnet", text) for text in texts)
