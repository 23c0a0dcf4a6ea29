"""Input size limits. All are well above typical use and are checked before memory is allocated."""

from pathlib import Path
from typing import NamedTuple

from h3dnet.errors import InputError


class Limit(NamedTuple):
    maximum: int
    unit: str

    def check_size(self, value: float, source: Path | str) -> None:
        if value > self.maximum:
            raise InputError(f"{source} has {value:,.0f} {self.unit}, and the limit is {self.maximum:,}.")


VIEWS = Limit(5_000, "views")
IMAGE = Limit(150_000_000, "pixels")
SCENE = Limit(1_000_000_000, "pixels in the selected views")
VIDEO = Limit(600, "seconds of video")
MESH = Limit(1_000_000_000, "bytes")
ARCHIVE = Limit(100_000_000, "bytes when unpacked")
TEXT = Limit(1_000_000_000, "bytes")
LAYER = Limit(8_192, "units in a layer, latent code or grid dimension")
