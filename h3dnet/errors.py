"""The exception types of h3dnet. Every message is a single sentence addressed to the user."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


class H3DNetError(Exception):
    """Base class of all expected errors."""

    def __init__(self, message: str, image_records: Sequence[Any] = ()) -> None:
        """`image_records` are the `ImageRecord`s of the inputs, if they had been read."""
        super().__init__(message)
        self.image_records = image_records

    @property
    def pictures(self) -> list[dict[str, Any]]:
        """The status of each input image, in the format of "pictures" in run.json."""
        return [image.summary for image in self.image_records]


class InputError(H3DNetError):
    """A file or setting cannot be used."""


class FitError(H3DNetError):
    """The input was readable, but reconstruction produced no valid head."""


def serialise_error(error: Exception) -> dict[str, object]:
    return {"error": str(error)} | ({"pictures": error.pictures} if isinstance(error, H3DNetError) else {})


def format_list(names: Sequence[str], max_count: int = 5) -> str:
    """Join up to `max_count` of `names` for use in a message."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def build_unknown_name_error(category: str, name: str, choices: Iterable[str]) -> InputError:
    """Return an error for the unknown `name` that suggests the closest of `choices`."""
    (closest,) = difflib.get_close_matches(name, list(choices), n=1, cutoff=0)
    return InputError(f"Unknown {category} '{name}': did you mean '{closest}'?")
