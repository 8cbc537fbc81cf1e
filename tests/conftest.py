import os
from pathlib import Path

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"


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
