import os
from unittest.mock import patch

# Tests use no network. This must be set before the Hub's client is imported.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest
import torch
from hypothesis import settings

import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """Start with the files that run the workflow. They are the longest, and one left for last would run alone."""
    items.sort(key=lambda item: not hasattr(item.module, "Project"))


@pytest.fixture(autouse=True)
def empty_user_cache(tmp_path, monkeypatch):
    """Give each test an empty cache, since the grader remembers its checks there."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def restored_environment():
    """Undo what a stage that ran in this process has set."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Return a tiny model's folder, by its name in `tiny.PRESETS`. It is shared, so copy it before changing it."""
    root = tmp_path_factory.mktemp("models")

    def get(name):
        if not (root / name).exists():
            tiny.save(name, root / name)
        return root / name

    return get


@pytest.fixture(params=tiny.PRESETS)
def any_checkpoint(request, checkpoint):
    return checkpoint(request.param)
