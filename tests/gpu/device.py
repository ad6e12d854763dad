"""Where these tests run. Without a GPU, `scripts/check_gpu.sh --cpu` rehearses them."""

import os

import pytest

# Torch may read this only at the first matmul, and some tests multiply before any run begins.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

DEVICE = os.environ.get("SWIN_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
