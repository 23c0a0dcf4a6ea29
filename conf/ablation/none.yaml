# @package _global_
# The baseline. Each other file in this group disables one component of Pixel2Mesh.
ablation: none
