"""The lifecycle of a command's output directory: locking, skipping finished runs, and replacing results."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from h3dnet.errors import H3DNetError, InputError, serialise_error
from h3dnet.migrations import list_unhashed_files
from h3dnet.runs.files import hash_file, remove_path, write_atomically
from h3dnet.runs.ownership import FAILED_DIRECTORY, OutputDirectory, get_root, hash_tree, is_swap_unfinished
from h3dnet.runs.provenance import MESH_FILE, read_head_id, remove_derived_outputs
from h3dnet.runs.records import ATTEMPT_FILE, RUN_FILE, read_run, read_superseding_attempt, write_record

KEY_LENGTH = 16
JOB_INDEX = ContextVar("sweep_job_index", default=0)


class Run:
    """One execution of `command`, identified by `settings` and `inputs`. `outputs` are `OutputDirectory` patterns.

    The outputs listed in `diagnostics` are saved even if the run raises H3DNetError.
    """

    def __init__(
        self,
        directory: Path,
        command: str,
        settings: Mapping[str, Any],
        inputs: Mapping[str, str],
        outputs: Sequence[str],
        diagnostics: Sequence[str] = (),
    ) -> None:
        self.directory, self._diagnostics = directory, diagnostics
        self._output = OutputDirectory(directory, [*outputs, RUN_FILE])
        self._identity: dict[str, object] = {"command": command, "settings": dict(settings), "inputs": dict(inputs)}
        self.key = hashlib.sha256(json.dumps(self._identity).encode()).hexdigest()[:KEY_LENGTH]
        self.checkpoint = directory / f".progress-{self.key}"
        """The checkpoint path, unique to this run's identity. It is deleted when the run finishes."""
        self.is_finished = False
        self.is_resumed = False
        """Whether the directory contains a run with the same identity that is not being overwritten."""
        self._has_result = False
        self._source_roots: set[str] = set()

    @contextmanager
    def acquire_lock(self, overwrite: bool, sources: Sequence[Path] = (), head_id: str | None = None) -> Iterator[None]:
        """Lock the directory. Raise InputError if the run would replace `sources` or, without `overwrite`, a result.

        A run that derives from the head `head_id` may share a directory with other outputs of that head.
        """
        roots = [(self.directory / root).resolve() for root in self._output.roots]
        for source in sources:
            if any(map(source.resolve().is_relative_to, roots)):
                raise InputError(f"Writing to {self.directory} would replace the input {source}: change out=.")
        directory = self.directory.resolve()
        inner_sources = (path for source in sources if (path := source.resolve()).is_relative_to(directory))
        self._source_roots = {get_root(path.relative_to(directory).as_posix()) for path in inner_sources}
        with self._output.acquire_lock():
            self._inspect_directory(overwrite, head_id)
            try:
                yield
            except Exception as error:
                if not self.is_finished:
                    with suppress(InputError, OSError):  # Do not mask the original error.
                        _write_status(self._output, "failed", self._identity | serialise_error(error), self._has_result)
                raise

    @contextmanager
    def stage_outputs(self) -> Iterator[Path]:
        """Yield a staging directory for the new result, to be passed to `commit_outputs`."""
        _write_status(self._output, "running", self._identity, self._has_result)
        with self._output.stage_outputs() as staged:
            try:
                yield staged
            except H3DNetError as error:
                if names := [name for name in self._diagnostics if (staged / name).exists()]:
                    error.add_note(f"See {self._save_diagnostics(staged, error) / names[-1]}")
                raise

    def publish_checkpoint(self, name: str) -> None:
        """Copy the checkpoint to the output `name`, unless the directory contains a prior result."""
        if not self._has_result:
            self._output.install_file(name, shutil.copyfile(self.checkpoint, self._output.state_path / name))

    def restore_checkpoint(self, name: str) -> None:
        """Resume from the output `name` if it is the only checkpoint of this unfinished run."""
        if self.is_resumed and not (self.is_finished or self.checkpoint.exists()) and (self.directory / name).exists():
            with write_atomically(self.checkpoint) as temporary_path:
                shutil.copyfile(self.directory / name, temporary_path)

    def commit_outputs(
        self, staged: Path, in_place: Sequence[Path] = (), /, head_ids: Sequence[str] | None = None, **details: object
    ) -> None:
        """Install `staged` as the result. `in_place` lists result files written directly to the output directory."""
        for path in in_place:
            name = path.relative_to(self.directory).as_posix()
            (staged / name).parent.mkdir(exist_ok=True)
            self._output.manifest.setdefault(name, [hash_file(path)])
            shutil.copyfile(path, staged / name)
        files = hash_tree(staged)
        details |= {} if head_ids is None else {"head_ids": head_ids}
        output_fields = {"outputs": sorted(set(map(get_root, files))), "files": files}
        write_record(staged / RUN_FILE, "finished", self._identity | details | output_fields)
        stale_roots = set(filter(FAILED_DIRECTORY.fullmatch, map(get_root, self._output.manifest))) - self._source_roots
        before_swap = partial(remove_derived_outputs, self.directory, head_ids or ()) if MESH_FILE in files else None
        self._output.replace_result(staged, RUN_FILE, head_ids, stale_roots, before_swap)
        self.is_finished = True
        for path in [self.directory / ATTEMPT_FILE, *self.directory.glob("*.progress-" + "[0-9a-f]" * KEY_LENGTH)]:
            path.unlink(missing_ok=True)

    def _save_diagnostics(self, staged: Path, error: H3DNetError) -> Path:
        """Save the diagnostics and return their directory: failed-N if a prior result or user-edited files exist."""
        for path in list(staged.iterdir()):
            if path.name not in self._diagnostics:
                remove_path(path)
        if self._has_result or not all(map(self._output.is_owned, self._output.list_existing())):
            directory = self._output.find_unused_path("failed")  # Registered so that the next result deletes it.
            self._output.register_files({f"{directory.name}/{name}": sha for name, sha in hash_tree(staged).items()})
            return staged.replace(directory)
        write_record(staged / RUN_FILE, "failed", self._identity | serialise_error(error) | {"files": {}})
        self._output.replace_result(staged, RUN_FILE)
        return self.directory

    def _inspect_directory(self, overwrite: bool, head_id: str | None) -> None:
        previous = _import_record(self._output)
        is_same_run = self._identity.items() <= previous.items()
        with suppress(InputError, KeyError, FileNotFoundError):  # A migration may have changed the checkpoint's key.
            if self._identity.items() <= (latest := read_run(self.directory, ATTEMPT_FILE) or previous).items():
                (self.directory / f".progress-{latest['checkpoint_key']}").replace(self.checkpoint)
        self.is_resumed, was_finished = is_same_run and not overwrite, previous.get("status") == "finished"
        self.is_finished = self.is_resumed and was_finished and self._is_complete(previous)
        if self.is_finished:
            (self.directory / ATTEMPT_FILE).unlink(missing_ok=True)
            return
        if self._output.head_ids != [head_id]:
            self._reject_other_result_type()
        self._output.reject_user_files(existing := self._output.list_existing())
        is_occupied = was_finished or any(get_root(name) not in (RUN_FILE, *self._diagnostics) for name in existing)
        was_interrupted = not previous and RUN_FILE in self._output.manifest  # Killed while replacing run.json.
        if is_occupied and not is_same_run and not overwrite and not was_interrupted:
            hint = "change out=, or add overwrite=true"
            raise InputError(f"{self.directory} contains results of other settings or inputs: {hint}.")
        self._has_result = was_finished or bool(self._output.unhashed_files) or (is_occupied and not is_same_run)

    def _reject_other_result_type(self) -> None:
        """Raise InputError if part of another command's result would remain, unless it is an input of this run."""
        foreign_roots = self._output.list_foreign_roots()
        foreign_roots += [MESH_FILE] if MESH_FILE not in self._output.roots and read_head_id(self.directory) else []
        if foreign_roots and self._source_roots.isdisjoint(foreign_roots):
            result = f"another kind of result ({foreign_roots[0]}), which this command does not replace"
            raise InputError(f"{self.directory} contains {result}: change out=.")

    def _is_complete(self, record: Mapping[str, Any]) -> bool:
        """Return whether all files of `record` exist and are in the manifest. User edits are allowed."""
        files, manifest = record.get("files", {}), self._output.manifest
        all_exist = all((self.directory / name).exists() for name in [*record.get("outputs", ()), *files])
        all_match = all(digest in manifest.get(name, ()) for name, digest in files.items())
        return all_exist and all_match and not is_swap_unfinished(self.directory)


def write_job_status(
    path: Path, command: str, settings: Mapping[str, Any], status: str, keeps_result: bool = False, **details: object
) -> None:
    """Record the status of a job that has not locked `path`. In a non-empty directory, record only "failed".

    `keeps_result` means that the job would not have replaced the existing result, which therefore stays current.
    """
    output = OutputDirectory(path, [RUN_FILE])
    with suppress(InputError), output.acquire_lock():
        is_same_command = _import_record(output).get("command", command) == command
        is_occupied = any(entry.name not in (output.state_path.name, RUN_FILE, ".lock") for entry in path.iterdir())
        if not is_occupied or (status == "failed" and is_same_command):
            content = {"command": command, "settings": settings, "inputs": {}, **details}
            content |= {"keeps_result": True} if keeps_result and not read_superseding_attempt(path) else {}
            _write_status(output, status, content, is_occupied and bool(output.manifest or (path / RUN_FILE).exists()))


def _write_status(output: OutputDirectory, status: str, content: Mapping[str, object], has_result: bool) -> None:
    write_record(attempt := output.path / ATTEMPT_FILE, status, {**content, "files": {}})
    if not has_result:
        output.install_file(RUN_FILE, attempt)


def _import_record(output: OutputDirectory) -> dict[str, Any]:
    """Return run.json and import its files into the manifest, which a copied directory may lack."""
    record, path = read_run(output.path), output.path / RUN_FILE
    if "h3dnet" not in record.get("versions", ()):
        return {}
    output.import_hashes(record.get("files", {}), RUN_FILE)
    if "files" not in record:
        files = [name for name in output.list_existing() if (output.path / name).is_file()]
        output.unhashed_files = list_unhashed_files(path, record, sorted(set(files).difference(output.manifest)))
    return record
