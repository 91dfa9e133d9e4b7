"""Find a Hub dataset's commit, and explain why one can't be had. `hub_rows` reads it, which takes `datasets`."""

from contextlib import AbstractContextManager

import huggingface_hub

from winnow.data.sources.spec import SourceSpec
from winnow.model.hub import explained


def dataset_commit(name: str, revision: str | None) -> str:
    remedy = f"Check the name or path, any @revision and the network. {_remedy(name)}"
    with explained(f"'{name}' is no file or folder, and the Hub does not give such a dataset", remedy):
        return str(huggingface_hub.dataset_info(name, revision=revision, timeout=30).sha)


def explaining_dataset(spec: SourceSpec) -> AbstractContextManager[None]:
    return explained(f"{spec.label} can't be loaded", f"Check the network. {_remedy(spec.repository)}")


def _remedy(name: str) -> str:
    page = f"{huggingface_hub.constants.ENDPOINT}/datasets/{name}"
    return f"If it is gated or private, ask for access at {page} and run `hf auth login`."
