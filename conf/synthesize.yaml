defaults: [common, _self_]

mesh: ???
landmarks: null  # Found on the mesh if not given.
views: 32
pixels: 512  # Each picture's width and height.
seed: 0
light: camera  # What the lights stay with: the camera, or the room.
cues: []  # The ground-truth maps to write: normal, depth or both.
