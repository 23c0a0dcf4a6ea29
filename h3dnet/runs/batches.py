"""Per-item error handling for batches: a failed item is reported by name and does not stop the batch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from h3dnet.errors import H3DNetError, format_list


def describe_error(error: BaseException) -> str:
    """Return the error message, prefixed with the exception type unless it is an H3DNetError or OSError."""
    return str(error) if isinstance(error, H3DNetError | OSError) else f"{type(error).__name__}: {error}"


class PartialBatchError(H3DNetError):
    """At least one batch item failed. The results of the other items were written."""


class BatchFailures:
    def __init__(self) -> None:
        self.errors: dict[str, str] = {}  # Item name -> error message.

    @contextmanager
    def catch_errors(self, name: str) -> Iterator[None]:
        """Catch an exception in the block, record it under `name` and print it."""
        try:
            yield
        except Exception as error:
            self.errors[name] = describe_error(error)
            print(f"Failed: {name}: {self.errors[name]}", file=sys.stderr, flush=True)

    def raise_if_any(self, summary: str) -> None:
        if self.errors:
            raise PartialBatchError(f"Not every item finished ({format_list([*self.errors])}). {summary}")
