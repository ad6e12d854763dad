"""The hub's real client, against a server of our own on the loopback interface."""

import pytest

from swin.errors import InputError
from swin.formats.files import locate
from tests.support.hub import loopback_hub

PREPROCESSOR = "preprocessor_config.json"


@pytest.fixture
def answers(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    answers = {"model.safetensors": {}, "config.json": {}, PREPROCESSOR: {"size": 32}}
    with loopback_hub("owner/name", answers, tmp_path, monkeypatch):
        yield answers


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", PREPROCESSOR])
@pytest.mark.parametrize("status", [403, 503])
def test_an_error_is_not_an_absent_file(answers, name, status):
    answers.update({"pytorch_model.bin": {}, name: (status, "")})
    with pytest.raises(InputError, match=f"{name} could not be fetched.*{status}") as refusal:
        locate("owner/name")
    assert "None" not in str(refusal.value)


def test_an_absent_file_is_absent_and_stays_so_while_the_hub_is_down(answers):
    del answers[PREPROCESSOR]
    answers["pytorch_model.bin"] = answers.pop("model.safetensors")
    found = locate("owner/name")
    assert (found.weights.name, found.preprocessor) == ("pytorch_model.bin", {})
    answers.update(dict.fromkeys([*answers, PREPROCESSOR, "model.safetensors"], (503, "")))
    assert locate("owner/name") == found


def test_shards_are_fetched_and_stay_while_the_hub_is_down(answers):
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    del answers["model.safetensors"]
    answers["model.safetensors.index.json"] = {"weight_map": dict(zip("ab", shards))}
    answers.update(dict.fromkeys(shards, b"weights"))
    found = locate("owner/name")
    assert [path.name for path in found.shards] == shards
    answers.update(dict.fromkeys(answers, (503, "")))
    assert locate("owner/name") == found


def test_a_revision(answers):
    assert locate("owner/name").preprocessor == {"size": 32, "revision": "main"}
    assert locate("owner/name@v2").preprocessor == {"size": 32, "revision": "v2"}
    with pytest.raises(InputError, match="no revision 'v3'"):
        locate("owner/name@v3")


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository(answers, status):
    answers["model.safetensors"] = status, "GatedRepo"
    with pytest.raises(InputError, match="gated.*HF_TOKEN"):
        locate("owner/name")
