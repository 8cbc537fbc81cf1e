"""Downloads, through the real Hub client, from a stand-in on loopback."""

import hashlib
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import hf_hub_download

from tests.envs.test_webshop import write_shop
from tests.serving import serve_in_a_thread
from trl_agents.cli import main
from trl_agents.envs import WebShop
from trl_agents.envs.webshop import files

FIRST, SECOND = (f"/datasets/{repository}/resolve/{revision}/" for repository, revision in files.MIRRORS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files that the stand-in serves, by path. Both mirrors start with good copies."""
    good = {name: (write_shop(tmp_path) / name).read_bytes() for name in (files.PRODUCTS, files.ATTRIBUTES)}
    good[files.HUMAN_INSTRUCTIONS] = b"{}"
    served = {mirror + name: content for mirror in (FIRST, SECOND) for name, content in good.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = served.get(self.path, b"")
            self.send_response(200 if content else 404)
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", self.path.split("/")[-2])
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(served.get(self.path, b""))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        serve_in_a_thread(server)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        client = partial(hf_hub_download, endpoint=endpoint, cache_dir=tmp_path / "cache", token=False)
        monkeypatch.setattr(files, "hf_hub_download", client)
        monkeypatch.setattr(files, "SHA256", {name: hashlib.sha256(data).hexdigest() for name, data in good.items()})
        yield served
        server.shutdown()


def test_the_shop_is_downloaded_once(hub):
    assert len(WebShop().tasks("train")) == 4
    hub.clear()
    assert len(WebShop().tasks("train")) == 4


def test_the_second_mirror_makes_up_for_the_first(hub):
    hub[FIRST + files.PRODUCTS] = b"[]"
    del hub[FIRST + files.ATTRIBUTES]
    assert len(WebShop().tasks("train")) == 4


def test_a_damaged_copy_in_the_cache_is_replaced(hub):
    del hub[SECOND + files.PRODUCTS]
    files.download(files.PRODUCTS).write_bytes(b"[")
    assert files.download(files.PRODUCTS).read_bytes() == hub[FIRST + files.PRODUCTS]


def test_without_a_good_copy_the_error_gives_each_cause_and_the_way_out(hub):
    hub[FIRST + files.PRODUCTS] = b"[]"
    del hub[SECOND + files.PRODUCTS]
    with pytest.raises(OSError, match=r"wrong checksum.*404.*`data_dir`"):
        WebShop()


def test_the_data_command_fills_a_folder_and_keeps_what_is_there(hub, tmp_path, capsys):
    command = ["data", "webshop", "--data_dir", str(tmp_path / "shop")]
    with pytest.raises(SystemExit, match="is missing"):
        main([*command, "--check"])
    main(command)
    assert capsys.readouterr().out.count(": the published file") == 3
    edited = tmp_path / "shop" / files.PRODUCTS
    edited.write_bytes(edited.read_bytes() + b"\n")
    main(command)
    output = capsys.readouterr().out
    assert f"{files.PRODUCTS}: differs" in output and "train: 4 goals" in output
