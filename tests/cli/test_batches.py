"""Job names, planning and worker processes of a batch, with the reconstruction mocked."""

import json
import os
import signal
import sys
import unicodedata
from unittest.mock import patch

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from h3dnet.runs.records import serialise_job, write_record

NAMES = [
    "राम",
    "रीमा",
    "रमा",
    "Ann Lee",
    "Ann-Lee",
    "ann lee",
    "🙂",
    "🙃",
    "José",
    unicodedata.normalize("NFD", "José"),
]
NAMES += ["a,b", "it's ${x}", "a\\", "स" * 84 + "1", "स" * 84 + "2", os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8")]


def create_scenes(root, names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "me.jpg").touch()
    return root


def finish_job(job):
    if job.scene.name == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    write_record(job.out / "run.json", "finished", {"command": "reconstruct", "settings": serialise_job(job)})


def read_records(output_directory):
    records = {path.parent.name: json.loads(path.read_text()) for path in output_directory.glob("*/run.json")}
    return {record["settings"]["scene"].rpartition("/")[2]: (name, record) for name, record in records.items()}


@pytest.fixture(params=["1", "2"], ids=["one_process", "workers"])
def run_batch(request, cli, monkeypatch, tmp_path):
    if request.param == "2" and sys.platform != "linux":
        pytest.skip("Only forked workers inherit the mocked run_reconstruct.")
    monkeypatch.setenv("OMP_NUM_THREADS", request.param)
    monkeypatch.setattr("h3dnet.cli.batch.START_METHOD", "fork")
    monkeypatch.setattr("h3dnet.workflows.reconstruct.run_reconstruct", finish_job)
    return lambda *options: cli("reconstruct", f"scene={tmp_path}/in", f"out={tmp_path}/out", *options)


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems reject several of these names.")
def test_distinct_scene_names_get_distinct_directories(run_batch, tmp_path):
    create_scenes(tmp_path / "in", NAMES)
    run_batch()
    records = read_records(tmp_path / "out")
    assert {name: record["status"] for name, (_, record) in records.items()} == dict.fromkeys(NAMES, "finished")
    assert records["रीमा"][0] == "रीमा_all_fast_seed-0"
    assert len({unicodedata.normalize("NFC", name).casefold() for name, _ in records.values()}) == len(NAMES)


def test_new_scene_does_not_reuse_existing_job_directory(run_batch, tmp_path):
    for names in (["Ann-Lee", "Bo"], ["Ann Lee"], []):
        create_scenes(tmp_path / "in", names)
        run_batch()
        assert read_records(tmp_path / "out")["Ann-Lee"][0] == "Ann-Lee_all_fast_seed-0"
    assert len(list((tmp_path / "out").glob("*/run.json"))) == 3


@pytest.mark.parametrize("options", [[], ["hydra/launcher=basic"]])
def test_config_composition_count_is_independent_of_batch_size(cli, monkeypatch, tmp_path, options):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    call_counts, load_configuration = [], ConfigLoaderImpl.load_configuration
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("h3dnet.workflows.reconstruct.run_reconstruct", raise_interrupt)
    for scene_count in (2, 40):
        scenes_directory = create_scenes(tmp_path / str(scene_count), map(str, range(scene_count)))
        with (
            patch.object(ConfigLoaderImpl, "load_configuration", autospec=True, side_effect=load_configuration) as spy,
            pytest.raises(SystemExit, match="130"),
        ):
            cli("reconstruct", f"scene={scenes_directory}", f"out={tmp_path}/out{scene_count}", *options)
        call_counts.append(spy.call_count)
    assert 0 < call_counts[0] == call_counts[1]


@pytest.mark.parametrize("run_batch", ["2"], indirect=True)
def test_worker_crash_fails_only_current_job(run_batch, tmp_path):
    create_scenes(tmp_path / "in", ["a", "crash", "d", "e", "f"])
    with pytest.raises(SystemExit, match="Not every job"):
        run_batch()
    records = {name: record for name, (_, record) in read_records(tmp_path / "out").items()}
    assert "crashed or was killed" in records.pop("crash")["error"]
    assert [record["status"] for record in records.values()] == ["finished"] * 4


@pytest.mark.parametrize("run_batch", ["1"], indirect=True)
def test_corrupt_scene_directory_does_not_abort_planning(run_batch, tmp_path):
    scenes_directory = create_scenes(tmp_path / "in", ["a", "b", "c"])
    (scenes_directory / "a/.h3dnet").mkdir()
    for name in ("a/.h3dnet/files.json", "b/capture.json", "b/cameras.npz"):
        (scenes_directory / name).write_text("{")
    assert run_batch().startswith("All 3 jobs")
