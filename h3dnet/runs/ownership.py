"""Manifest of the files that h3dnet wrote to a directory. Unlisted or edited files are never deleted or replaced."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from h3dnet.errors import InputError, format_list
from h3dnet.migrations import VERSIONS
from h3dnet.runs.files import hash_file, open_document, remove_path, write_json

STATE_DIRECTORY, MANIFEST_FILE = ".h3dnet", "files.json"
STAGING_DIRECTORY, BACKUP_DIRECTORY, LOCK_FILE = "new", "old", "lock"
FAILED_DIRECTORY, EARLIER_DIRECTORY = re.compile(r"failed-\d+"), re.compile(r"earlier-\d+")
"""Subdirectories for the diagnostics of a failed attempt, and for a replaced result that had no file hashes."""


class OutputDirectory:
    """`outputs` are the path patterns of a result, with wildcards in the last component only.

    A matching user file is rejected, because it would be overwritten or mistaken for part of the result. A pattern
    with a trailing slash is a directory that may also contain user files.
    """

    def __init__(self, path: Path, outputs: Sequence[str]) -> None:
        self.path, self.state_path, self._patterns = path, path / STATE_DIRECTORY, outputs
        self.roots = set(map(get_root, outputs))
        self.manifest: dict[str, list[str]] = {}
        """The accepted hashes of each file that h3dnet wrote. A file has two hashes while it is being replaced."""
        self.head_ids: list[str] = []  # IDs of the heads that the files derive from.
        self.unhashed_files: list[str] = []
        """Files of a run that recorded no hashes. They may contain user edits, so they are backed up, not deleted."""

    @contextmanager
    def acquire_lock(self, timeout_seconds: float = 0) -> Iterator[None]:
        """Acquire the inter-process lock of the directory and load its manifest."""
        self.state_path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.state_path / LOCK_FILE).acquire(timeout_seconds)
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}.") from None
        with lock:
            self.manifest, self.head_ids = read_manifest(self.path)
            yield

    def import_hashes(self, hashes: Mapping[str, str], record_name: str) -> None:
        """Add the run record `record_name` and its file `hashes` to the manifest, which a copied directory may lack."""
        imported = _drop_external_paths({name: [digest] for name, digest in hashes.items()})
        self.manifest = imported | {record_name: [hash_file(self.path / record_name)]} | self.manifest

    def register_files(self, hashes: Mapping[str, str]) -> None:
        self._save_manifest(self.manifest | {name: [digest] for name, digest in hashes.items()})

    def remove_owned_files(self) -> None:
        """Delete every unmodified file in the manifest."""
        for name in filter(self.is_owned, self.manifest):
            (self.path / name).unlink()
        self._remove_empty_directories(self.manifest)
        self._save_manifest({})

    def is_owned(self, name: str) -> bool:
        """Return whether `name` is a regular file whose hash matches the manifest."""
        path, hashes = self.path / name, self.manifest.get(name, [])
        return bool(hashes) and path.is_file() and not path.is_symlink() and hash_file(path) in hashes

    def list_existing(self) -> list[str]:
        """Return the paths that match an output pattern, and non-directories where an output needs a directory."""
        existing = set()
        for directory, _, pattern in (output.rpartition("/") for output in self._patterns):
            for ancestor in map(str, (PurePosixPath(directory), *PurePosixPath(directory).parents)):
                if os.path.lexists(self.path / ancestor) and not (self.path / ancestor).is_dir():
                    existing.add(ancestor)
            for path in (self.path / directory).iterdir() if (self.path / directory).is_dir() else ():
                if fnmatchcase(path.name.lower(), pattern.lower()):
                    existing.add(str(PurePosixPath(directory, path.name)))
        return sorted(existing)

    def list_foreign_roots(self) -> list[str]:
        """Return the top-level names in the manifest that are not among `outputs` and would survive a replacement."""
        roots = {get_root(name) for name in self.manifest if (self.path / name).exists()} - self.roots
        return sorted(root for root in roots if not FAILED_DIRECTORY.fullmatch(root))

    def reject_user_files(self, names: Iterable[str]) -> None:
        existing = {name for name in names if os.path.lexists(self.path / name)}.difference(self.unhashed_files)
        if user_files := sorted(name for name in existing if not self.is_owned(name)):
            cause = f"contains files that h3dnet did not write, or that were edited since ({format_list(user_files)})"
            raise InputError(f"{self.path} {cause}: move them, or write to another directory.")

    def find_unused_path(self, stem: str) -> Path:
        return next(path for suffix in count(1) if not os.path.lexists(path := self.path / f"{stem}-{suffix}"))

    @contextmanager
    def stage_outputs(self) -> Iterator[Path]:
        remove_path(staged := self.state_path / STAGING_DIRECTORY)
        staged.mkdir()
        try:
            yield staged
        finally:
            remove_path(staged)

    def install_file(self, name: str, source: Path) -> None:
        """Move the file `source` to `name` and record its hash."""
        self.reject_user_files([name])
        digest = hash_file(source)
        self._save_manifest(self.manifest | {name: [*self.manifest.get(name, ()), digest]})
        source.replace(self.path / name)
        self.register_files({name: digest})

    def replace_result(
        self,
        staged: Path,
        commit_file: str = "",
        head_ids: Sequence[str] | None = None,
        stale_roots: Collection[str] = (),
        before_swap: Callable[[], None] | None = None,
    ) -> None:
        """Replace the previous result with the files in `staged`, rolling back on failure.

        `commit_file` is removed first and installed last, so it marks a complete result. Unmodified files under
        `stale_roots` are deleted too. `before_swap` is called after all checks have passed.
        """
        hashes, roots = hash_tree(staged), {*self.roots, *stale_roots}
        self.reject_user_files([*self.list_existing(), *hashes])  # Files may have changed during the run.
        if before_swap:
            before_swap()
        old_names = [name for name in self.manifest if get_root(name) in roots and self.is_owned(name)]
        archive, backup = self.find_unused_path("earlier"), self.state_path / BACKUP_DIRECTORY
        moves = [(self.path / name, backup / name) for name in sorted(old_names, key=lambda name: name != commit_file)]
        moves += [(self.path / name, archive / name) for name in self.unhashed_files if name not in old_names]
        moves += [(staged / name, self.path / name) for name in sorted(hashes, key=lambda name: name == commit_file)]
        self._save_manifest(self.manifest | {name: [*self.manifest.get(name, ()), hashes[name]] for name in hashes})
        remove_path(backup)
        backup.mkdir()
        try:
            _move_files(moves)
        finally:
            self._remove_empty_directories([*old_names, *self.unhashed_files, *hashes])
            remove_path(backup)
        self.unhashed_files, self.head_ids = [], self.head_ids if head_ids is None else list(head_ids)
        retained = {name: self.manifest[name] for name in self.manifest if name not in old_names}
        self._save_manifest(retained | {name: [digest] for name, digest in hashes.items()})

    def _remove_empty_directories(self, names: Iterable[str]) -> None:
        for parent in sorted({parent for name in names for parent in PurePosixPath(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (self.path / parent).rmdir()

    def _save_manifest(self, manifest: dict[str, list[str]]) -> None:
        content = {"version": VERSIONS[MANIFEST_FILE], "files": manifest, "head_ids": self.head_ids}
        write_json(self.state_path / MANIFEST_FILE, content)
        self.manifest = manifest


@contextmanager
def open_output(path: Path, outputs: Sequence[str], timeout_seconds: float = 0) -> Iterator[OutputDirectory]:
    """Lock the directory `path`. On exit, remove its state directory if no file of the manifest exists."""
    output, is_new = OutputDirectory(path, outputs), not path.exists()
    with output.acquire_lock(timeout_seconds):
        try:
            yield output
        finally:
            with suppress(OSError):
                is_unused = {entry.name for entry in output.state_path.iterdir()} <= {LOCK_FILE, MANIFEST_FILE}
                if is_unused and not any((path / name).exists() for name in output.manifest):
                    remove_path(output.state_path)
                    if is_new:
                        path.rmdir()


@contextmanager
def write_new_scene(path: Path, outputs: Sequence[str]) -> Iterator[Path]:
    """Yield a staging directory whose files move to `path` if the block succeeds. Reject an existing result."""
    with open_output(path, outputs) as output:
        if not is_swap_unfinished(path, "image") and (existing := output.list_existing()):
            raise InputError(f"{path} already contains a complete or partial scene ({existing[0]}).")
        if foreign_roots := output.list_foreign_roots():
            raise InputError(f"{path} contains another result ({foreign_roots[0]}): choose another directory.")
        output.reject_user_files(output.list_existing())
        with output.stage_outputs() as staged:
            yield staged
            output.replace_result(staged)


def is_swap_unfinished(directory: Path, output: str = "") -> bool:
    """Return whether a result replacement is in progress or was killed. If `output` is given, it must be part of it."""
    state = directory / STATE_DIRECTORY
    return (state / BACKUP_DIRECTORY).exists() and (not output or (state / STAGING_DIRECTORY / output).exists())


def reject_unfinished_swap(directory: Path, output: str = "") -> None:
    if is_swap_unfinished(directory, output):
        raise InputError(f"{directory} is partially written: rerun the command that created it.")


def get_root(name: str) -> str:
    return name.partition("/")[0]


def hash_tree(root: Path) -> dict[str, str]:
    return {path.relative_to(root).as_posix(): hash_file(path) for path in sorted(root.rglob("*")) if path.is_file()}


def read_manifest(directory: Path) -> tuple[dict[str, list[str]], list[str]]:
    """Return the hashes by file name, and the head IDs."""
    if not (path := directory / STATE_DIRECTORY / MANIFEST_FILE).exists():
        return {}, []
    with open_document(path, MANIFEST_FILE, "a file manifest") as content:
        return _drop_external_paths(content["files"]), list(map(str, content.get("head_ids", ())))


def _drop_external_paths(manifest: dict[str, list[str]]) -> dict[str, list[str]]:
    """Drop absolute paths and paths with "..", so that a manifest cannot list files outside its directory."""
    return {name: list(manifest[name]) for name in manifest if not Path(name).anchor and ".." not in Path(name).parts}


def _move_files(moves: Sequence[tuple[Path, Path]]) -> None:
    started_moves = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            started_moves.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(started_moves):
            if not os.path.lexists(source):
                target.replace(source)
        raise
