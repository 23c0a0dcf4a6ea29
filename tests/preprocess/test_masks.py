import numpy as np
import pytest
from PIL import Image

import h3dnet

BACKGROUND = np.array([90, 130, 200], np.uint8)


@pytest.mark.parametrize("has_bystander", [False, True])
def test_mask_covers_subject_and_excludes_bystander(demo_scene, tmp_path, has_bystander):
    image = Image.new("RGB", (512, 512), tuple(BACKGROUND))
    if has_bystander:  # Its blue channel is saturated, which identifies its pixels.
        bystander = Image.fromarray(demo_scene.images[1] | np.array([0, 0, 255], np.uint8)).resize((330, 330))
        image.paste(bystander, (250, 90), Image.fromarray(demo_scene.masks[1]).resize(bystander.size))
    image.paste(Image.fromarray(demo_scene.images[0]), mask=Image.fromarray(demo_scene.masks[0]))
    h3dnet.prepare([np.array(image)], tmp_path / "scene")
    scene = h3dnet.load_scene(tmp_path / "scene")
    mask = scene.masks[0] > 127
    assert mask.sum() == pytest.approx((demo_scene.masks[0] > 127).sum(), rel=0.05)
    is_other = (np.abs(scene.images[0].astype(int) - BACKGROUND).sum(axis=2) < 20) | (scene.images[0][..., 2] > 245)
    assert is_other[mask].mean() < 0.03
