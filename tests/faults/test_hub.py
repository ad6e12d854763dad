"""The hub's real client, against a server of our own on the loopback interface."""

import hashlib
import http.server
import json
import threading
import time

import pytest
from huggingface_hub import __version__, constants, hf_hub_url

from swin.errors import InputError
from swin.weights.sources import locate

PREPROCESSOR = "preprocessor_config.json"

pytestmark = pytest.mark.skipif(
    __version__.startswith("0."), reason="this client fixes its address as it is imported"
)


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers `/owner/name/resolve/REVISION/FILE` with what `server.answers` holds for it."""

    def do_HEAD(self):
        revision, name = self.path.split("/")[-2:]
        answer = self.server.answers.get(name, (404, "EntryNotFound"))
        if revision not in ("main", "v2"):
            answer = 404, "RevisionNotFound"
        status, code = answer if isinstance(answer, tuple) else (200, "")
        body = b"" if status != 200 else json.dumps({**answer, "revision": revision}).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        self.send_header("ETag", hashlib.sha1(name.encode() + body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def answers(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        assert hf_hub_url("owner/name", "a").startswith(url), "the client would ask another host"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        server.answers = {"model.safetensors": {}, "config.json": {}, PREPROCESSOR: {"size": 32}}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.answers
        server.shutdown()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", PREPROCESSOR])
@pytest.mark.parametrize("status", [403, 503])
def test_an_error_is_not_an_absent_file(answers, name, status):
    answers.update({"pytorch_model.bin": {}, name: (status, "")})
    with pytest.raises(InputError, match=f"{name} could not be fetched.*{status}"):
        locate("owner/name")


def test_an_absent_file_is_absent_and_stays_so_while_the_hub_is_down(answers):
    del answers[PREPROCESSOR]
    answers["pytorch_model.bin"] = answers.pop("model.safetensors")
    found = locate("owner/name")
    assert (found.weights.name, found.preprocessor) == ("pytorch_model.bin", {})
    answers.update(dict.fromkeys([*answers, PREPROCESSOR, "model.safetensors"], (503, "")))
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
