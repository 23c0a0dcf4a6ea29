"""Access to the input images of a completed run, verified by their hashes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from h3dnet.errors import InputError
from h3dnet.io.scene import Scene, SceneDirectory
from h3dnet.runs.records import hash_inputs, read_run

PREPARED_DIRECTORY = "scene"


@dataclass(frozen=True)
class SourceImages:
    run_directory: Path = Path()
    record: Mapping[str, Any] = field(default_factory=dict)
    """The content of run.json when the head was loaded, or empty for a head saved outside a run."""

    def load_views(self, views: Sequence[int]) -> Scene | None:
        """Load `views`, or return None if a file is missing or modified. Masks may be edited, and are not verified."""
        if not self.record:
            return None
        outputs = self.record.get("files", {})
        hashes = self.record["inputs"] | {key.removeprefix(f"{PREPARED_DIRECTORY}/"): outputs[key] for key in outputs}
        # Version 0.1.0 did not hash the prepared scene, so skip verification if run.json is unchanged.
        is_unhashed = "files" not in self.record and PREPARED_DIRECTORY in self.record.get("outputs", ())
        skip_verification = is_unhashed and read_run(self.run_directory) == self.record
        fallbacks = [] if skip_verification else [Path(self.record["settings"]["scene"])]
        for directory in [self.run_directory / PREPARED_DIRECTORY, *fallbacks]:
            with suppress(InputError, KeyError):
                stored_scene = SceneDirectory(directory)
                files = stored_scene.list_files(views, with_cues=False)
                files = [path for path in files if path.parent != directory / "mask"]
                if skip_verification or hash_inputs(files, directory).items() <= hashes.items():
                    return stored_scene.load_views(views, with_cues=False)
        return None
