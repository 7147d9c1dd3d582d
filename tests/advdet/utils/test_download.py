"""Downloads, from a server that the test starts on loopback."""

import hashlib
import re
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from advdet.errors import UserError
from advdet.utils.download import download_if_missing


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVDET_DATA", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a.weights").write_bytes(b"weights")
    (tmp_path / "page.html").write_text("<html>Moved</html>")
    with zipfile.ZipFile(tmp_path / "Set.zip", "w") as archive:
        archive.writestr("Set/a.txt", "label")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_fetches_file_with_matching_checksum(server_url):
    checksum = hashlib.sha256(b"weights").hexdigest()
    assert (
        download_if_missing("darknet/a.weights", f"{server_url}/a.weights", checksum).read_bytes()
        == b"weights"
    )


def test_download_extracts_archive_once(server_url):
    assert (download_if_missing("Set", f"{server_url}/Set.zip") / "a.txt").read_text() == "label"
    assert download_if_missing("Set", f"{server_url}/missing.zip").is_dir()


@pytest.mark.parametrize(
    ("name", "cause"), [("a.weights", "wrong checksum"), ("missing", "HTTP status 404")]
)
def test_failed_download_names_url_and_path_and_leaves_no_file(server_url, name, cause, tmp_path):
    with pytest.raises(UserError, match=rf"{server_url}/{name} \({cause}\).*home/a\.weights"):
        download_if_missing("a.weights", f"{server_url}/{name}", "0" * 64)
    assert not list((tmp_path / "home").iterdir())


def test_download_tries_mirrors_in_order_until_checksum_matches(server_url, capsys):
    urls = [f"{server_url}/{name}" for name in ("missing", "page.html", "a.weights", "unused")]
    path = download_if_missing("a.weights", urls, hashlib.sha256(b"weights").hexdigest())
    assert path.read_bytes() == b"weights"
    assert re.findall(r"GET /(\S+)", capsys.readouterr().err) == [
        "missing",
        "page.html",
        "a.weights",
    ]


def test_failed_download_names_every_mirror(server_url):
    urls = [f"{server_url}/missing", f"{server_url}/page.html"]
    with pytest.raises(
        UserError, match=r"missing \(HTTP status 404\) or .*html \(wrong checksum\)"
    ):
        download_if_missing("a.weights", urls, "0" * 64)
