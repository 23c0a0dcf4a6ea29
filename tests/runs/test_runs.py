"""Skipping, overwriting, locking and failure handling of runs."""

import json

import pytest

from h3dnet import InputError
from h3dnet.runs.files import write_atomically
from h3dnet.runs.run import Run


def run_job(directory, text, overwrite=False, should_fail=False, sources=()):
    """Return True if the job ran and False if it was skipped."""
    run = Run(directory, "test", {"text": text}, {}, ["result.txt"])
    with run.acquire_lock(overwrite, sources):
        if run.is_finished:
            return False
        with run.stage_outputs() as staged:
            (staged / "result.txt").write_text(text)
            if should_fail:
                raise OSError("disk full")
            run.commit_outputs(staged)
    return True


def test_finished_run_is_skipped_unless_output_is_missing(tmp_path):
    assert run_job(tmp_path, "a")
    assert not run_job(tmp_path, "a")
    (tmp_path / "result.txt").unlink()
    assert run_job(tmp_path, "a")


def test_result_is_replaced_only_by_successful_overwrite(tmp_path):
    run_job(tmp_path, "a")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="overwrite=true"):
        run_job(tmp_path, "b")
    with pytest.raises(OSError, match="disk full"):
        run_job(tmp_path, "b", overwrite=True, should_fail=True)
    assert not run_job(tmp_path, "a")
    assert run_job(tmp_path, "b", overwrite=True)
    assert [(tmp_path / name).read_text() for name in ("result.txt", "notes.txt")] == ["b", "mine"]


def test_failed_run_is_recorded_without_outputs_and_allows_rerun(tmp_path):
    with pytest.raises(OSError, match="disk full"):
        run_job(tmp_path, "a", should_fail=True)
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"
    assert not list(tmp_path.rglob("result.txt"))
    assert run_job(tmp_path, "b")


def test_overwrite_rejects_user_files_and_inputs(tmp_path):
    (tmp_path / "result.txt").write_text("mine")
    with pytest.raises(InputError, match=r"did not write.*result\.txt"):
        run_job(tmp_path, "a", overwrite=True)
    with pytest.raises(InputError, match="replace the input"):
        run_job(tmp_path, "a", overwrite=True, sources=[tmp_path / "result.txt"])
    assert (tmp_path / "result.txt").read_text() == "mine"


def test_locked_directory_rejects_second_run(tmp_path):
    with (
        Run(tmp_path, "test", {}, {}, []).acquire_lock(overwrite=False),
        pytest.raises(InputError, match="Another run"),
    ):
        run_job(tmp_path, "a")


def test_newer_record_version_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"version": 99, "status": "finished"}')
    with pytest.raises(InputError, match="version 99"):
        run_job(tmp_path, "a")


def test_interrupted_atomic_write_preserves_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def run_rejected_job(directory, text, overwrite=False):
    run = Run(directory, "test", {"text": text}, {}, ["result.txt", "logs/*"], ["logs"])
    with pytest.raises(InputError, match="rejected"), run.acquire_lock(overwrite), run.stage_outputs() as staged:
        (staged / "result.txt").write_text("partial")
        (staged / "logs").mkdir()
        (staged / "logs/note").write_text(text)
        raise InputError("rejected")


def test_diagnostics_are_saved_and_replaced_unless_edited(tmp_path):
    run_rejected_job(tmp_path, "a")
    run_rejected_job(tmp_path, "b")
    assert (tmp_path / "logs/note").read_text() == "b"
    assert not (tmp_path / "result.txt").exists()
    (tmp_path / "logs/note").write_text("mine")
    with (
        pytest.raises(InputError, match="logs/note"),
        Run(tmp_path, "test", {"text": "b"}, {}, ["logs/*"]).acquire_lock(True),
    ):
        pass
    assert (tmp_path / "logs/note").read_text() == "mine"


def test_input_error_preserves_previous_result(tmp_path):
    run_job(tmp_path, "a")
    run_rejected_job(tmp_path, "b", overwrite=True)
    assert not run_job(tmp_path, "a")
    assert [(tmp_path / name).read_text() for name in ("result.txt", "failed-1/logs/note")] == ["a", "b"]
