# Pixel2Mesh (Wang et al., 2018): one forward pass of a trained network.
_target_: h3dnet.methods.pixel2mesh.method.ForwardPass
name: pixel2mesh
pixel_mm: 0.6
