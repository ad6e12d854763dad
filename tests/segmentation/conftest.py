import pytest

import swin
from tests.segmentation.shapes import OPTS, write_scenes


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Six training and three validation images with masks. Do not change them."""
    return write_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="session")
def segmenter(scenes, tmp_path_factory):
    """A run that has learned the scenes. Do not change it."""
    opts = {**OPTS, "TRAIN.EPOCHS": 8, "TRAIN.EVAL_FREQ": 8}
    return swin.train("segment", opts, data=scenes, output=tmp_path_factory.mktemp("segmenter"))
