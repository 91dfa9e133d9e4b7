"""Everything that Winnow asks of the Hugging Face Hub about models and dataset commits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import huggingface_hub as hub

from winnow.data.spec import SourceSpec
from winnow.errors import WinnowError, first_line
from winnow.formats.headers import (
    CONFIG,
    INDEX,
    NOT_COMPANIONS,
    PICKLED,
    SINGLE_FILE,
    Header,
    read_headers,
    shard_names,
)

_MODEL_REMEDY = "Check the name, `revision` and the network; a gated or private model needs `hf auth login`."


@contextmanager
def explained(subject: str, remedy: str) -> Iterator[None]:
    """The Hub's client raises the errors of whichever HTTP library it uses, so none is left out."""
    try:
        yield
    except WinnowError:
        raise
    except Exception as error:
        raise WinnowError(f"{subject} ({first_line(error)}). {remedy}") from error


def model_commit(name: str, revision: str | None, key: str = "model") -> str:
    """Without a network, the commit that is in the cache."""
    with explained(f"{key}={name}: no such folder, and the Hub does not give it", _MODEL_REMEDY):
        return Path(hub.hf_hub_download(name, CONFIG, revision=revision)).parent.name


def model_folder(name: str, commit: str) -> Path:
    """The model's snapshot in the cache. It uses the network only if the config is not there."""
    with explained(f"model={name}: its config is not in the Hub cache", _MODEL_REMEDY):
        return Path(hub.hf_hub_download(name, CONFIG, revision=commit)).parent


def model_headers(name: str, commit: str) -> dict[str, Header]:
    """Downloads no weights."""
    if _has_weights(folder := model_folder(name, commit)):
        return read_headers(folder)
    with explained(f"model={name}: its safetensors headers can't be read", _MODEL_REMEDY):
        files = hub.get_safetensors_metadata(name, revision=commit).files_metadata
    return {
        tensor: Header(shard, info.dtype, tuple(info.shape))
        for shard, file in files.items()
        for tensor, info in file.tensors.items()
    }


def fetch_companions(name: str, commit: str) -> None:
    with explained(f"model={name}: its tokenizer can't be downloaded", _MODEL_REMEDY):
        hub.snapshot_download(name, revision=commit, ignore_patterns=list(NOT_COMPANIONS))


def fetch_weights(name: str, commit: str) -> None:
    if _has_weights(folder := model_folder(name, commit)):
        return
    with explained(f"model={name}: its weights can't be downloaded", "Check the network and the free disk space."):
        hub.snapshot_download(name, revision=commit, allow_patterns=[INDEX, SINGLE_FILE])
        is_listed = any((folder / own).is_file() for own in (INDEX, SINGLE_FILE))
        hub.snapshot_download(name, revision=commit, allow_patterns=shard_names(folder) if is_listed else PICKLED)


def is_fetched(name: str, commit: str) -> bool:
    """Whether the cache still holds the model. It never uses the network."""
    config = hub.try_to_load_from_cache(name, CONFIG, revision=commit)
    return isinstance(config, str) and (_has_weights(folder := Path(config).parent) or any(folder.glob(PICKLED)))


def _dataset_remedy(name: str) -> str:
    page = f"{hub.constants.ENDPOINT}/datasets/{name}"
    return f"If it is gated or private, ask for access at {page} and run `hf auth login`."


def explaining_dataset(spec: SourceSpec) -> AbstractContextManager[None]:
    return explained(f"{spec.label} can't be loaded", f"Check the network. {_dataset_remedy(spec.repository)}")


def dataset_commit(name: str, revision: str | None) -> str:
    remedy = f"Check the name or path, any @revision and the network. {_dataset_remedy(name)}"
    with explained(f"'{name}' is no file or folder, and the Hub does not give such a dataset", remedy):
        return str(hub.dataset_info(name, revision=revision, timeout=30).sha)


def _has_weights(folder: Path) -> bool:
    listed = (folder / SINGLE_FILE).is_file() or (folder / INDEX).is_file()
    return listed and all((folder / shard).is_file() for shard in shard_names(folder))
