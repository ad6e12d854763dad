"""Where these tests run. Without a GPU, `scripts/check_gpu.sh --cpu` rehearses them."""

import os

import pytest

DEVICE = os.environ.get("SWIN_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
