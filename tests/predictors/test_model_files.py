"""Tests of model downloads, using a local HTTP server and a local wheel."""

import hashlib
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from h3dnet import InputError
from h3dnet.predictors import model_files
from h3dnet.predictors.model_files import BACKBONE, DETECTOR, REPOSITORY, REVISION, get_model_path

WEIGHTS = b"weights"


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("H3DNET_MODELS", raising=False)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(model_files, "get_temporary_cache", lambda: tmp_path / "temporary")
    monkeypatch.setattr(model_files, "HASHES", dict.fromkeys([DETECTOR, BACKBONE], hashlib.sha256(WEIGHTS).hexdigest()))


@pytest.fixture
def hub_requests(monkeypatch):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(WEIGHTS)

        def log_request(self, *_):
            requests.append((self.command, self.path, dict(self.headers)))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield requests
        server.shutdown()


def test_download_is_one_anonymous_request(monkeypatch, hub_requests):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert get_model_path(BACKBONE).read_bytes() == get_model_path(BACKBONE).read_bytes() == WEIGHTS
    ((method, path, headers),) = hub_requests
    assert (method, path) == ("GET", f"/{REPOSITORY}/resolve/{REVISION}/model.safetensors")
    assert headers.keys() == {"Accept-Encoding", "Connection", "Host", "User-Agent"}
    assert headers["User-Agent"] == "h3dnet"


def test_corrupt_cached_model_is_downloaded_again(hub_requests):
    get_model_path(BACKBONE).write_bytes(b"")
    assert get_model_path(BACKBONE).read_bytes() == WEIGHTS


def test_unwritable_cache_uses_temporary_directory(hub_requests, tmp_path):
    (tmp_path / "cache").write_text("A regular file makes mkdir fail, including for root.")
    assert get_model_path(BACKBONE) == get_model_path(BACKBONE) == tmp_path / "temporary" / BACKBONE
    assert len(hub_requests) == 1


def test_download_with_hash_mismatch_is_rejected(hub_requests):
    model_files.HASHES[BACKBONE] = "0"
    with pytest.raises(InputError, match="SHA-256"):
        get_model_path(BACKBONE)


def test_download_executes_nothing_from_working_directory(monkeypatch, tmp_path):
    with zipfile.ZipFile(tmp_path / "mediapipe-0.10.21-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"mediapipe/{DETECTOR}", WEIGHTS)
        wheel.writestr(
            "mediapipe-0.10.21.dist-info/METADATA", "Metadata-Version: 2.1\nName: mediapipe\nVersion: 0.10.21"
        )
        wheel.writestr("mediapipe-0.10.21.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    (tmp_path / "pip.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PYTHONPATH": "."}.items():
        monkeypatch.setenv(name, value)
    assert get_model_path(DETECTOR).read_bytes() == WEIGHTS
    assert not (tmp_path / "executed").exists()
