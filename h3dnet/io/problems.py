"""Problem codes for input images. Services depend on the codes, so their meanings must stay stable."""

from typing import NamedTuple

from h3dnet.errors import InputError
from h3dnet.runs.privacy import strip_directories


class Problem(NamedTuple):
    code: str
    text: str
    """A human-readable description, printed after the image name."""


UNREADABLE = Problem("unreadable", "it cannot be read")
NO_FACE = Problem("no_face", "no face found")
SEVERAL_FACES = Problem("several_faces", "two people of similar size")
FACE_TOO_SMALL = Problem("face_too_small", "the face is too small")
TURNED_TOO_FAR = Problem("turned_too_far", "turned too far to show both eyes")
HEAD_NOT_IN_FRAME = Problem("head_not_in_frame", "its camera does not see the head")
NOT_REGISTERED = Problem("not_registered", "it cannot be registered to the other images")
BLURRED = Problem("blurred", "blurred")
SURPLUS = Problem("surplus", "another image covers the same viewing direction")
BAD_MASK = Problem("bad_mask", "its mask is inconsistent with the head fitted to all views")
WRONG_CAMERA = Problem("wrong_camera", "its camera is inconsistent with the others, and may belong to another view")
DIFFERENT_FACE = Problem("different_face", "its face does not match the others")
POOR_MATCH = Problem("poor_match", "its skin matches the others poorly")
OCCLUDED = Problem("occluded", "an object such as spectacles or a hand covers part of the head, and is ignored")
SHOWS_CARD = Problem("shows_card", "it shows a card on the forehead, and card= does not name it")
NO_PARALLAX = Problem("no_parallax", "all views share one direction, so the head's depth comes from the prior")
_BY_CODE = {value.code: value for value in list(globals().values()) if isinstance(value, Problem)}


def get_problem(code: str) -> Problem:
    return _BY_CODE.get(code, Problem(code, code))


def from_read_error(error: InputError) -> Problem:
    return UNREADABLE._replace(text=strip_directories(str(error)))
