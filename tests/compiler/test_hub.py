"""Fetching from the Hub, with its real client and a stand-in server."""

import functools
import hashlib
import http.server
import threading

import huggingface_hub
import pytest

import tenjit
from tenjit import llm
from tenjit.hub import fetch
from tenjit.llm import hugging_face
from tests.support.llm_tools import seeded

COMMIT = "7" * 40


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded("qwen2", tmp_path_factory.mktemp("model"), layers=1)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as every repository. `answers` has other statuses and headers for files."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            file = folder / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.exists() else b""
            usual = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
            usual |= {} if content else {"X-Error-Code": "EntryNotFound"}
            status, headers = server.answers.get(file.name, (200 if content else 404, usual))
            self.send_response(status)
            for header in (headers | {"Content-Length": len(content)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answers = [], {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        own = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=own, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


def names(paths):
    return [path.name for path in paths]


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("owner/repo", "main"),
        ("owner/repo@v1.0", "v1.0"),
        ("hf://owner/repo@refs/pr/12", "refs%2Fpr%2F12"),
        ("hf://owner/repo@a%2Fb/", "a%2Fb"),
    ],
)
def test_a_repository_at_a_revision(source, revision, hub, folder):
    assert names(llm._files(source)) == names(hugging_face.in_folder(folder))
    assert hub.asked[0] == f"/owner/repo/resolve/{revision}/config.json"
    assert f"/owner/repo/resolve/{COMMIT}/model.safetensors" in hub.asked


def test_a_file_of_a_pull_request(hub):
    assert fetch("hf://owner/repo@refs/pr/3/a/config.json").is_file()
    assert hub.asked[0] == "/owner/repo/resolve/refs%2Fpr%2F3/a/config.json"


def test_a_file_that_the_hub_withholds_is_not_a_missing_one(hub, folder):
    want = names(hugging_face.in_folder(folder))
    hub.answers["chat_template.jinja"] = 403, {}
    with pytest.raises(tenjit.Error, match=r"cannot ask the Hub for chat_template\.jinja: .*403"):
        llm.load("owner/repo")
    hub.answers["chat_template.jinja"] = 404, {}  # As a mirror says it.
    assert names(llm._files("owner/repo")) == want
    huggingface_hub.constants.HF_HUB_OFFLINE, hub.asked = True, []
    assert names(llm._files("owner/repo")) == want and not hub.asked
