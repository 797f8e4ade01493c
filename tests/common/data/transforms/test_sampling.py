"""The distribution of augmentation parameters."""

import numpy as np
import pytest

from common.config.augmentation import AugmentationConfig
from common.data.transforms.sampling import sample_transform
from common.spec import Preprocessing


def test_detr_recipe_has_the_papers_sizes_and_probabilities():
    rng, augmentation = np.random.default_rng(0), AugmentationConfig("detr", flip=True)
    transforms = [sample_transform((480, 640), augmentation, Preprocessing(), rng) for _ in range(1000)]
    assert {min(transform.size) for transform in transforms} == set(range(480, 801, 32))
    assert np.mean([transform.is_flipped for transform in transforms]) == pytest.approx(0.5, abs=0.05)
    assert np.mean([transform.crop_box == (0, 0, 1, 1) for transform in transforms]) == pytest.approx(0.5, abs=0.05)
