defaults:
  - common
  - _self_
  - method: fast
  - size: full
  - experiment: null

scene: ???  # A scene directory, or any input of prepare.
tag: null  # Filters the scenes of an H3DS or 3DFAW directory.
views: all
prior: null  # A prior file. Defaults to the method's built-in prior.
steps: null  # Rescales the method's schedule to this number of steps.
seed: 0
device: auto
cell_mm: 1.5  # The marching cubes cell size on the head.
unit: null  # Sets the scale from the calibration's unit: mm, cm, inches or metres.
pupils_mm: null  # Or from the interpupillary distance.
card: null  # Or from an additional image with an ID-1 card (bank card size) flat on the forehead.
known_mm: {head_circumference: null, head_breadth: null, head_length: null, pupil_distance: null, ear_to_ear_breadth: null,
  face_height: null, nose_length: null, nose_width: null, mouth_width: null, ear_length: null}  # Or from one of these.
export: null  # Whether to write the GLB, OBJ, STL and report.html. Enabled by default for photos and video.
triangles: 36000  # The triangle count of the GLB and the OBJ.
texture_size: 2048
cut_at_neck: false  # Omits the shoulders from the exports.
curve: false  # Evaluates the mesh after each stage, to plot error against time.
