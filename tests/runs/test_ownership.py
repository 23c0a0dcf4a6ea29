"""Output directory operations never delete or modify user files."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from h3dnet import InputError
from h3dnet.runs.provenance import write_head_outputs
from h3dnet.runs.records import read_latest_attempt, read_run
from h3dnet.runs.run import Run, write_job_status

COMMANDS = {
    "fit": (["mesh", "page", "logs/", "scene/image/*.jpg"], ["mesh", "page", "logs/a", "scene/image/0.jpg"]),
    "bare": (["mesh", "page", "logs/", "scene/"], ["mesh", "logs/b"]),
    "prepare": (["image/*.jpg", "cameras"], ["image/0.jpg", "image/1.jpg", "cameras"]),
}
FILE_NAMES = [
    *sorted({name for _, files in COMMANDS.values() for name in files}),
    *("run.json", "notes", "scene", "scene/film.blend", "image/holiday.JPG", "logs/exp1/a", "mesh/inner"),
    *(".lock", ".partial/mine", ".progress-notes", "failed-1/page", "earlier-1/mesh"),
]
OUTCOMES = st.sampled_from(["success", "success", "input error", "full disk"]) | st.tuples(
    st.sampled_from(["Ctrl-C", "kill"]), st.integers(0, 16)
)
ACTIONS = st.one_of(
    st.tuples(st.just("run"), st.sampled_from([*COMMANDS]), st.sampled_from("ab"), st.booleans(), OUTCOMES),
    st.tuples(st.sampled_from(["write", "delete"]), st.sampled_from(FILE_NAMES)),
    st.tuples(st.sampled_from(["save", "sweep", "copy"])),
)


def run_command(directory, command, text, overwrite=False, outcome="success", before_commit=lambda: None):
    outputs, files = COMMANDS[command]
    run = Run(directory, command, {"text": text}, {}, outputs, ["page"])
    with run.acquire_lock(overwrite):
        if run.is_finished:
            return
        with run.stage_outputs() as staged:
            for name in files:
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_text(f"{command} {text}")
            before_commit()
            if outcome in ("input error", "full disk"):
                raise InputError(outcome) if outcome == "input error" else OSError(outcome)
            run.commit_outputs(staged)


def run_with_interrupt(directory, interrupt_type, rename_count, action):
    """Interrupt `action` after `rename_count` renames. "kill" restores a snapshot taken at the interrupt."""
    replace, call_counter, snapshot = Path.replace, count(), directory.with_name("snapshot")

    def replace_or_interrupt(source, target):
        if next(call_counter) == rename_count:
            if interrupt_type == "kill":
                shutil.copytree(directory, snapshot)
            raise KeyboardInterrupt
        return replace(source, target)

    with patch.object(Path, "replace", replace_or_interrupt), suppress(KeyboardInterrupt):
        action()
    if snapshot.exists():
        shutil.rmtree(directory)
        snapshot.rename(directory)


def read_visible_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and ".h3dnet" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def try_read_record(directory):
    with suppress(InputError):
        return read_run(directory)
    return {}


def apply_action(directory, user_files, step, action_type, *arguments):
    if action_type == "run" and isinstance(arguments[-1], tuple):
        run_with_interrupt(directory, *arguments[-1], lambda: run_command(directory, *arguments[:-1]))
    elif action_type == "run":
        run_command(directory, *arguments)
    elif action_type == "write":
        (path := directory / arguments[0]).parent.mkdir(parents=True, exist_ok=True)
        manifest_path = directory / ".h3dnet/files.json"
        record = try_read_record(directory) if arguments[0] == "run.json" and manifest_path.exists() else {}
        is_tracked = record and "run.json" in manifest_path.read_text()
        path.write_text(text := json.dumps((record if is_tracked else {}) | {"mine": step}))
        user_files[arguments[0]] = text
    elif action_type == "delete":
        (directory / arguments[0]).unlink()
        user_files.pop(arguments[0], None)
    elif action_type == "save":
        with write_head_outputs(directory, ["mesh"], "0") as staged:
            (staged / "mesh").write_text("saved")
    elif action_type == "sweep":
        write_job_status(directory, "fit", {}, "failed")
    elif "run.json" not in user_files:  # Simulate a copy that omits hidden directories.
        shutil.rmtree(directory / ".h3dnet")


@settings(max_examples=120)
@given(actions=st.lists(ACTIONS, min_size=4, max_size=14))
def test_random_actions_preserve_user_files_and_finished_result(actions):
    with tempfile.TemporaryDirectory() as root:
        directory, user_files, files = Path(root, "out"), {}, {}
        directory.mkdir()
        for step, action in enumerate(actions):
            previous_files, was_finished = files, try_read_record(directory).get("status") == "finished"
            with suppress(InputError, OSError):
                apply_action(directory, user_files, step, *action)
            files = read_visible_files(directory)
            assert user_files.items() <= files.items()
            if was_finished and action[0] == "run" and action[-1] in ("input error", "full disk"):
                assert previous_files.items() <= files.items()


@pytest.mark.parametrize("interrupt_type", ["Ctrl-C", "kill"])
@pytest.mark.parametrize("rename_count", range(14))
def test_interrupted_swap_is_consistent_and_can_be_rerun(tmp_path, interrupt_type, rename_count):
    run_command(directory := tmp_path / "out", "fit", "a")
    run_with_interrupt(
        directory, interrupt_type, rename_count, lambda: run_command(directory, "fit", "b", overwrite=True)
    )
    if (record := read_run(directory)) or interrupt_type == "Ctrl-C":
        assert {(directory / name).read_text() for name in COMMANDS["fit"][1]} == {f"fit {record['settings']['text']}"}
    run_command(directory, "fit", "b", overwrite=True)
    assert {text for name, text in read_visible_files(directory).items() if name != "run.json"} == {"fit b"}


def test_overwrite_preserves_user_files_and_deletes_stale_outputs(tmp_path):
    run_command(tmp_path, "fit", "a")
    for name in ("scene/film.blend", "logs/mine"):
        (tmp_path / name).write_text("mine")
    run_command(tmp_path, "bare", "b", overwrite=True)
    assert sorted(read_visible_files(tmp_path)) == ["logs/b", "logs/mine", "mesh", "run.json", "scene/film.blend"]


def test_file_edited_during_run_is_preserved(tmp_path):
    run_command(tmp_path, "fit", "a")
    with pytest.raises(InputError, match=r"edited since \(mesh\)"):
        run_command(tmp_path, "fit", "b", overwrite=True, before_commit=lambda: (tmp_path / "mesh").write_text("mine"))
    assert [(tmp_path / name).read_text() for name in ("mesh", "page")] == ["mine", "fit a"]


def test_symlinks_and_external_manifest_paths_are_not_replaced(tmp_path):
    run_command(directory := tmp_path / "out", "fit", "a")
    (directory / "mesh").rename(tmp_path / "external")
    manifest = json.loads((path := directory / ".h3dnet/files.json").read_text())
    path.write_text(
        json.dumps(manifest | {"files": manifest["files"] | {"logs/../../external": manifest["files"]["mesh"]}})
    )
    run_command(directory, "fit", "b", overwrite=True)
    (directory / "mesh").unlink()
    (directory / "mesh").symlink_to(tmp_path / "external")
    with pytest.raises(InputError, match=r"\(mesh\)"):
        run_command(directory, "fit", "c", overwrite=True)
    assert (tmp_path / "external").read_text() == "fit a"


def test_failed_attempt_is_reported_until_result_is_revalidated(tmp_path):
    run_command(tmp_path, "fit", "a")
    with pytest.raises(OSError, match="full disk"):
        run_command(tmp_path, "fit", "a", overwrite=True, outcome="full disk")
    assert (read_run(tmp_path)["status"], read_latest_attempt(tmp_path)["status"]) == ("finished", "failed")
    run_command(tmp_path, "fit", "a")
    assert read_latest_attempt(tmp_path)["status"] == "finished"


def test_unhashed_result_is_backed_up_unless_newer_than_record(tmp_path):
    run_command(tmp_path, "prepare", "a")
    shutil.rmtree(tmp_path / ".h3dnet")
    record = {name: value for name, value in read_run(tmp_path).items() if name != "files"}
    (tmp_path / "run.json").write_text(json.dumps(record))
    record_mtime = (tmp_path / "run.json").stat().st_mtime
    os.utime(tmp_path / "cameras", (record_mtime + 9, record_mtime + 9))
    run_command(tmp_path, "prepare", "a")
    with pytest.raises(InputError, match=r"\(cameras\)"):
        run_command(tmp_path, "prepare", "b", overwrite=True)
    os.utime(tmp_path / "cameras", (record_mtime - 9, record_mtime - 9))
    run_command(tmp_path, "prepare", "b", overwrite=True)
    assert [(tmp_path / name).read_text() for name in ("cameras", "earlier-1/cameras")] == ["prepare b", "prepare a"]
