"""A Hugging Face hub of one repository, on the loopback interface, for the hub's real client."""

import contextlib
import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import __version__, constants, hf_hub_url


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers `/owner/name/resolve/REVISION/FILE` with what `server.answers` holds for the file.

    That is its bytes, a dict to send as JSON with the revision, or a status and an error code.
    """

    def do_HEAD(self):
        revision, name = self.path.split("/")[-2:]
        answer = self.server.answers.get(name, (404, "EntryNotFound"))
        if revision not in ("main", "v2"):
            answer = 404, "RevisionNotFound"
        if not self.path.startswith(f"/{self.server.repository}/resolve/"):
            answer = 404, "RepoNotFound"
        status, code = answer if isinstance(answer, tuple) else (200, "")
        if isinstance(answer, dict):
            answer = json.dumps({**answer, "revision": revision}).encode()
        body = answer if status == 200 else b""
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


@contextlib.contextmanager
def loopback_hub(repository, answers, cache, monkeypatch):
    """Serve the repository, and point this process's client at it, with `cache` as its cache."""
    if __version__.startswith("0."):
        pytest.skip("this client fixes its address as it is imported")
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        assert hf_hub_url(repository, "a").startswith(url), "the client would ask another host"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        server.repository = repository
        server.answers = answers
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
