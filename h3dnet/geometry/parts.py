"""The parts that a pixel can show."""

from enum import IntEnum


class Part(IntEnum):
    BACKGROUND = 0
    SKIN = 1  # Includes the brows and lips.
    EAR = 2
    EYE = 3
    MOUTH = 4  # The interior: teeth, gums and tongue.
    HAIR = 5
    FACIAL_HAIR = 6
    CLOTHING = 7  # Includes headwear that follows the skull.
    OCCLUDER = 8  # Spectacle frames, dark lenses, the brim of a cap, hands and other objects in front of the subject.
