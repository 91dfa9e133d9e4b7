"""Settings and fixtures for all tests. xdist's controller reads this before any worker starts, so it imports little."""

import compileall
import gc
import os
from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import settings

from paths import ROOT

# Tests use no network. This must be set before the Hub's client is imported.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """Compile the source, as installing it would. With PYTHONDONTWRITEBYTECODE, each process would do so again."""
    compileall.compile_dir(ROOT / "src", quiet=2)  # an import reports what does not compile


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking the libraries' objects, which live to the end, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000)  # as in a job
        gc.enable()


def pytest_generate_tests(metafunc):
    if "any_checkpoint" in metafunc.fixturenames:
        import tiny

        metafunc.parametrize("any_checkpoint", tiny.PRESETS, indirect=True)


def pytest_collection_modifyitems(items):
    """Start with the files that run the workflow. They are the longest, and one left for last would run alone."""
    items.sort(key=lambda item: not hasattr(item.module, "Project"))


def pytest_unconfigure():
    gc.freeze()  # pytest and Python both collect several times on their way out


@pytest.fixture(scope="session", autouse=True)
def usual_process():
    """Compute on one thread, and share between tests what is slow to make."""
    import torch
    from torch.utils import collect_env

    import drawing
    import forking

    torch.set_num_threads(1)
    collect_env.get_env_info = cache(collect_env.get_env_info)  # lm-eval asks after each task, and it runs pip
    drawing.install()
    forking.install()


@pytest.fixture(autouse=True)
def empty_user_cache(tmp_path, monkeypatch):
    """Give each test an empty cache, since the grader remembers its checks there."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def restored_environment():
    """Undo what a stage that ran in this process has set."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(scope="module", autouse=True)
def restored_environment_of_module():
    """Do the same for the stages that a module's fixtures run."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Return a tiny model's folder, by its name in `tiny.PRESETS`. It is shared, so copy it before changing it."""
    import tiny

    root = tmp_path_factory.mktemp("models")

    def get(name):
        if not (root / name).exists():
            tiny.save(name, root / name)
        return root / name

    return get


@pytest.fixture
def any_checkpoint(request, checkpoint):
    return checkpoint(request.param)
