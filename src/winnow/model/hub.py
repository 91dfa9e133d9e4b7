"""Fetch models and their tensor headers from the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub as hub
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from winnow.errors import WinnowError, first_line, naming_model
from winnow.model.checkpoint.companions import ADAPTER_CONFIG, refuse_adapter
from winnow.model.checkpoint.headers import (
    CONFIG,
    INDEX,
    NOT_COMPANIONS,
    PICKLED,
    SINGLE_FILE,
    Header,
    read_headers,
    read_json,
    shard_names,
)

if TYPE_CHECKING:
    from winnow.model.checkpoint.tensor_map import TensorMap

_MODEL_REMEDY = "Check the name, `revision` and the network; a gated or private model needs `hf auth login`."


@contextmanager
def explained(subject: str, remedy: str) -> Iterator[None]:
    """Turn any error into a WinnowError, since the Hub's client raises those of whichever HTTP library it uses."""
    try:
        yield
    except WinnowError:
        raise
    except Exception as error:
        raise WinnowError(f"{subject} ({first_line(error)}). {remedy}") from error


def model_commit(name: str, revision: str | None, key: str = "model") -> str:
    """Return a revision's commit. Without a network, that is the commit in the cache."""
    with explained(f"{key}={name}: no such folder, and the Hub does not give it", _MODEL_REMEDY):
        with suppress(EntryNotFoundError):  # first, since an adapter alone has no config
            refuse_adapter(Path(hub.hf_hub_download(name, ADAPTER_CONFIG, revision=revision)).parent, f"{key}={name}")
        return Path(hub.hf_hub_download(name, CONFIG, revision=revision)).parent.name


def refuse_cached_adapter(name: str, commit: str, key: str = "model") -> None:
    """Raise if the cache holds an adapter at that commit. It never uses the network."""
    if isinstance(config := hub.try_to_load_from_cache(name, ADAPTER_CONFIG, revision=commit), str):
        refuse_adapter(Path(config).parent, f"{key}={name}")


def model_folder(name: str, commit: str | None) -> Path:
    """Return the model's snapshot in the cache or, without a commit, the folder of that name.

    It uses the network only if a snapshot's config is not there.
    """
    if not commit:
        return Path(name).expanduser()
    with explained(f"model={name}: its config is not in the Hub cache", _MODEL_REMEDY):
        return Path(hub.hf_hub_download(name, CONFIG, revision=commit)).parent


def model_headers(name: str, commit: str) -> dict[str, Header]:
    """Return every tensor's header, without downloading any weights."""
    if _has_weights(folder := model_folder(name, commit)):
        return read_headers(folder)
    with explained(f"model={name}: its safetensors headers can't be read", _MODEL_REMEDY):
        files = _safetensors_metadata(name, commit).files_metadata
    return {
        tensor: Header(shard, info.dtype, tuple(info.shape))
        for shard, file in files.items()
        for tensor, info in file.tensors.items()
    }


def tensor_map(name: str, commit: str | None, trust_remote_code: bool) -> "TensorMap":
    """Read the headers of a model on the Hub or, without a commit, in a folder. It reads none of the weights."""
    from winnow.model.architecture.derive import architecture_of
    from winnow.model.checkpoint.tensor_map import TensorMap

    folder = model_folder(name, commit)
    if commit and trust_remote_code:
        fetch_companions(name, commit)
    with naming_model(name):
        architecture = architecture_of(read_json(folder / CONFIG), folder if trust_remote_code else None)
        headers = model_headers(name, commit) if commit else read_headers(folder)
        return TensorMap(architecture.for_tensors(headers), headers)


def _is_transient(error: BaseException) -> bool:
    """Return whether a request may succeed if repeated: it was cut off, throttled, or met a server error."""
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return status in (408, 429) or status >= 500
    return any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # of whichever httpx the client uses


@retry(retry=retry_if_exception(_is_transient), stop=stop_after_attempt(5), wait=wait_exponential(), reraise=True)
def _safetensors_metadata(name: str, commit: str) -> Any:
    """Request every shard's header. The client retries downloads, but not these requests."""
    return hub.get_safetensors_metadata(name, revision=commit)


def fetch_companions(name: str, commit: str) -> None:
    with explained(f"model={name}: its tokenizer can't be downloaded", _MODEL_REMEDY):
        hub.snapshot_download(name, revision=commit, ignore_patterns=list(NOT_COMPANIONS))
    refuse_cached_adapter(name, commit)


def fetch_small_files(name: str, commit: str, patterns: list[str]) -> bool:
    """Download those of the files that the model has. Return False if, with no network, the cache has to do."""
    if hub.is_offline_mode():
        return False
    with explained(f"model={name}: its tokenizer can't be downloaded", _MODEL_REMEDY):
        try:
            files = [file.rfilename for file in hub.model_info(name, revision=commit, timeout=10).siblings or ()]
        except Exception:
            if not isinstance(hub.try_to_load_from_cache(name, "tokenizer_config.json", revision=commit), str):
                raise
            return False
        for file in filter_repo_objects(files, allow_patterns=patterns):
            hub.hf_hub_download(name, file, revision=commit)
    return True


def fetch_weights(name: str, commit: str) -> None:
    if _has_weights(folder := model_folder(name, commit)):
        return
    with explained(f"model={name}: its weights can't be downloaded", "Check the network and the free disk space."):
        hub.snapshot_download(name, revision=commit, allow_patterns=[INDEX, SINGLE_FILE])
        is_listed = any((folder / file).is_file() for file in (INDEX, SINGLE_FILE))
        hub.snapshot_download(name, revision=commit, allow_patterns=shard_names(folder) if is_listed else PICKLED)


def file_sizes(name: str, revision: str | None, subject: str) -> tuple[str, dict[str, int]]:
    """Return a revision's commit, and the size of each of its files."""
    with explained(f"{subject}: the Hub does not give {name}", _MODEL_REMEDY):
        info = hub.model_info(name, revision=revision, files_metadata=True)
    return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}


def fetch_file(name: str, commit: str, file: str) -> Path:
    """Return a file's path in the cache. It uses the network only if the file is not there."""
    with explained(f"{name}: {file} can't be downloaded", "Check the network and the free disk space."):
        return Path(hub.hf_hub_download(name, file, revision=commit))


def is_cached(name: str, commit: str, file: str) -> bool:
    return isinstance(hub.try_to_load_from_cache(name, file, revision=commit), str)


def is_fetched(name: str, commit: str) -> bool:
    """Return whether the cache still holds the model. It never uses the network."""
    config = hub.try_to_load_from_cache(name, CONFIG, revision=commit)
    return isinstance(config, str) and (_has_weights(folder := Path(config).parent) or any(folder.glob(PICKLED)))


def _has_weights(folder: Path) -> bool:
    listed = (folder / SINGLE_FILE).is_file() or (folder / INDEX).is_file()
    return listed and all((folder / shard).is_file() for shard in shard_names(folder))
