defaults: [reconstruct, _self_]

scene: ${h3dnet_directory:}/demo
out: runs/demo
export: true
