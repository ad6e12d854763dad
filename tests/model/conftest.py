import pytest

from swin.kernels.cpu import library
from swin.utils import host

# What this CPU needs for each variant to differ from the one before it.
NEEDS = {"AVX2": set(), "AVX-512": {"avx512f"}, "AVX-512 with AMD's bfloat16": {"avx512_bf16"}}


@pytest.fixture(params=NEEDS)
def instruction_set(request, monkeypatch):
    """Each variant of the kernels that this CPU can run."""
    if missing := NEEDS[request.param] - host.cpu_features():
        pytest.skip(f"this CPU has no {missing.pop()}")
    features = host.cpu_features() - {"sse4a"}
    if request.param == "AVX2":
        features &= {"avx2", "fma"}
    if "AMD" in request.param:
        features |= {"sse4a"}
    monkeypatch.setattr(host, "cpu_features", lambda: features)
    library._library.cache_clear()
    yield
    library._library.cache_clear()
