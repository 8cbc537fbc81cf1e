import contextlib
import functools
import gc
import http.server
import importlib.util
import os
import signal
import ssl
from pathlib import Path

import pytest

from tests.serving import serve_in_a_thread
from tests.stand_in_endpoint import KEY, stand_in_endpoint
from tests.stand_in_hub import StandInHub

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"


def needs(module):
    """Skip a test that lacks an optional package, unless all of them are meant to be installed."""
    if importlib.util.find_spec(module) is None and not os.environ.get("TRL_AGENTS_TEST_EXTRAS"):
        pytest.skip(f"{module} is not installed; `make install-all` adds it", allow_module_level=True)


@pytest.fixture(scope="session", autouse=True)
def own_caches(tmp_path_factory):
    """Tests leave the user's games and caches alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALFWORLD_DATA", str(tmp_path_factory.mktemp("alfworld")))
        patch.setenv("TRL_AGENTS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Each `train` collects garbage, and would spend half a second on the libraries' own objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def remembered_lookups():
    """accelerate parses a package's metadata whenever it asks for one, and each HTTP client all the certificates."""
    import accelerate.utils.imports

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(accelerate.utils.imports, "_is_package_available"), (ssl, "create_default_context")]:
            patch.setattr(owner, name, functools.cache(getattr(owner, name)))
        yield


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("TRL_AGENTS_TEST_DATA")
    if not folder:
        pytest.skip("TRL_AGENTS_TEST_DATA does not name a folder of benchmark data")
    return Path(folder)


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """A folder with a tiny random model and its tokenizer."""
    from tests.tiny import tiny_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def file_server():
    """Call it with a folder to get the address at which its files are served, on loopback."""
    with contextlib.ExitStack() as stack:

        def serve(folder):
            handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            serve_in_a_thread(server)
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield serve


@pytest.fixture
def hub(monkeypatch, tmp_path):
    import datasets
    import huggingface_hub
    from huggingface_hub import constants
    from transformers.utils.hub import hf_api

    with StandInHub() as server:
        serve_in_a_thread(server)
        for client in (huggingface_hub.hf_api.api, hf_api()):
            monkeypatch.setattr(client, "endpoint", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        yield server
        server.shutdown()


@pytest.fixture
def usual_handlers():
    """A shell starts background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.fixture
def stub(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with stand_in_endpoint() as server:
        yield server
