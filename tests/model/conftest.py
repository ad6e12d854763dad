import pytest

from swin.model.kernels.cpu import library
from swin.utils import host


@pytest.fixture(params=["Intel", "AMD", "AVX2"])
def instruction_set(request, monkeypatch):
    """The kernels that each kind of CPU gets, as far as this one can run them."""
    features = host.cpu_features() - {"sse4a"}
    features &= {"avx2", "fma"} if "AVX2" in request.param else features
    features |= {"sse4a"} if "AMD" in request.param else set()
    monkeypatch.setattr(host, "cpu_features", lambda: features)
    library._library.cache_clear()
    yield
    library._library.cache_clear()
