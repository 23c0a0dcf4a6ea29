# @package _global_
# The H3DS comparison of the H3D-Net paper (h3dnet and idr), with fast added.
tag: h3d-net
hydra: {mode: MULTIRUN, sweeper: {params: {views: "V3,V4,V8,V16,V32", method: "fast,h3dnet,idr"}}}
