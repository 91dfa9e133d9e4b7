"""Reading a model's tensor headers from a stand-in for the Hub."""

from contextlib import ExitStack

import huggingface_hub
import pytest

from winnow.errors import WinnowError
from winnow.model import hub
from winnow.model.checkpoint.headers import read_headers

import hub_stand_in


@pytest.fixture
def headers_after(checkpoint, tmp_path, monkeypatch):
    """Return a function that reads the headers from a Hub whose first answers have the given statuses."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub._safetensors_metadata.retry, "sleep", lambda _: None)

    with ExitStack() as servers:

        def read(statuses):
            endpoint, _ = servers.enter_context(hub_stand_in.serve({"org/model": checkpoint("qwen3")}, (), statuses))
            template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
            client = huggingface_hub.HfApi(endpoint=endpoint)
            monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", client.get_safetensors_metadata)
            return hub.model_headers("org/model", hub_stand_in.COMMIT)

        yield read


def test_throttling_and_server_errors_are_retried(headers_after, checkpoint):
    assert headers_after([429, 503]) == read_headers(checkpoint("qwen3"))


@pytest.mark.parametrize("statuses", [[403], [503] * 1000], ids=["refused once", "always failing"])
def test_a_refusal_or_a_lasting_fault_is_explained(headers_after, statuses):
    with pytest.raises(WinnowError, match=f"model=org/model: its safetensors headers can't be read .*{statuses[0]}"):
        headers_after(statuses)
