defaults: [common, _self_]

input: ???  # An image, a directory of images, a video, a COLMAP directory or a transforms.json.
device: auto
