"""`segtrain download`, from a server of the test's own."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from scenes import contents

from segtrain.model import downloads

CONTENT = b"weights"
NAME = f"coco-{hashlib.sha256(CONTENT).hexdigest()[:8]}.pth"  # as torchvision names its files


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file that stands for the COCO weights. The ImageNet ones cannot be had."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / NAME).write_bytes(CONTENT)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site"))
    published = downloads.get_model_weights("maskrcnn_resnet50_fpn")["COCO_V1"].value
    monkeypatch.setattr(published, "url", f"http://127.0.0.1:{server.server_port}/{NAME}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield tmp_path / "site" / NAME
        server.shutdown()


def test_what_can_be_had_is_fetched_once_and_the_rest_is_named(served, tmp_path, command_line, capsys):
    cached = tmp_path / "torch/hub/checkpoints" / NAME
    command_line("download")
    assert cached.read_bytes() == CONTENT
    assert "Warning: The ImageNet weights are not in the cache" in capsys.readouterr().out
    served.unlink()
    command_line("download", "model.weights=coco")
    assert capsys.readouterr().out == f"coco: {cached}\n"


@pytest.mark.parametrize(
    ("spoil", "choice", "message"),
    [
        (lambda file: file.write_bytes(b"other"), "coco", "invalid hash"),
        (lambda file: file.unlink(), "auto", "The COCO weights are not in"),
        (lambda file: None, "imagenet", "The ImageNet weights are not in"),
        (lambda file: None, "none", "names nothing to download"),
    ],
)
def test_a_failure_is_an_error_and_caches_nothing(served, tmp_path, command_line, capsys, spoil, choice, message):
    spoil(served)
    with pytest.raises(SystemExit, match=r"^1$"):
        command_line("download", f"model.weights={choice}")
    assert message in capsys.readouterr().err
    assert not contents(tmp_path / "torch")
