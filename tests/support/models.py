"""Small architectures, and the mark for tests of the C kernels."""

import random
import shutil

import pytest

from swin.model.architecture import Architecture
from swin.utils import host

ARCH = Architecture(
    1, (64, 64), num_classes=3, embed_dim=8, depths=(2, 2, 2), num_heads=(1, 2, 2), window_size=4
)

needs_kernels = pytest.mark.skipif(
    "avx2" not in host.cpu_features() or not shutil.which("gcc"),
    reason="the kernels need AVX2 and gcc",
)


def random_architecture(seed):
    rng = random.Random(seed)
    stages, heads = rng.randint(1, 3), rng.choice([1, 2, 3])
    return Architecture(
        version=rng.choice([1, 2]),
        img_size=(rng.randint(4, 45), rng.randint(4, 45)),
        patch_size=rng.choice([2, 3, 4]),
        in_chans=rng.choice([1, 3, 5]),
        num_classes=5,
        embed_dim=heads * rng.choice([5, 8, 17, 32]),
        depths=(2,) * stages,
        num_heads=(heads,) * stages,
        window_size=rng.choice([2, 3, 4, 7, 9]),
        mlp_ratio=rng.choice([1.5, 4.0]),
        qkv_bias=rng.random() < 0.7,
        qk_scale=rng.choice([None, 0.3]),
        ape=rng.random() < 0.3,
        patch_norm=rng.random() < 0.7,
    )
