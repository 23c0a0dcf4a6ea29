_target_: h3dnet.prior.mlp_head.MlpHead
