defaults: [common, _self_]

scene: ???
tag: null  # Filters the scenes of an H3DS or 3DFAW directory.
mesh: ???  # A mesh file, or a directory of meshes named after their scenes.
landmarks: null  # Landmarks that align a mesh in another frame with the scene. Detected if not set.
face_only: false  # Omits the full-head metrics.
label: other  # The result's row in reports; views is its column.
views: all
