"""Resolve a GGUF file in `compare`: a path, or a Hub repository with a type, as llama.cpp spells it."""

import re
from pathlib import Path

from winnow.data.files.paths import looks_like_path
from winnow.errors import WinnowError
from winnow.model import hub
from winnow.model.resolved import Model, Original
from winnow.quantise.llama_cpp.names import SPLIT_ENDING, split_files
from winnow.store.files import file_stamp, fingerprint
from winnow.store.pins import Pins

_ON_HUB = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+):(?P<type>[\w.-]+)(?:@(?P<revision>.+))?")


def names_gguf(given: str) -> bool:
    path = Path(given).expanduser()
    return not path.is_dir() and bool(path.is_file() or path.suffix.lower() == ".gguf" or _ON_HUB.fullmatch(given))


def resolve_gguf(given: str, original: Original, pins: Pins) -> Model:
    """Return the file as a model with the original's tokenizer and template, so that it gets the same prompts."""
    if (spelled := _ON_HUB.fullmatch(given)) and not looks_like_path(given):
        commit, sizes = pins.once(f"gguf {given}", lambda: _listed(given, *spelled.groups()))
        name, weights = spelled["repository"], fingerprint(commit, sorted(sizes))
    else:
        paths = split_files(Path(given).expanduser().absolute())
        if missing := [path for path in paths if not path.is_file()]:
            raise WinnowError(
                f"compare={given}: there is no {missing[0]}. Check the path, and that every part is there."
            )
        pins.once(f"whole {fingerprint([(path, file_stamp(path)) for path in paths])}", lambda: _check(given, paths))
        name, commit, weights = given, None, fingerprint(list(pins.digests(paths).values()))
        sizes = {str(path): path.stat().st_size for path in paths}
    own = {"name": name, "commit": commit, "weights": weights, "gguf_files": sorted(sizes), "lacks_template": False}
    return Model.model_validate(original.model_dump(exclude={"layout"}) | own | {"file_bytes": sum(sizes.values())})


def _check(given: str, paths: list[Path]) -> bool:
    from winnow.quantise.llama_cpp.files import open_compared

    for path in paths:
        open_compared(given, path)
    return True


def _listed(given: str, repository: str, wanted: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """Return the repository's commit, and the sizes of the files whose names end in that type."""
    commit, sizes = hub.file_sizes(repository, revision, f"compare={given}")
    stems = {name: SPLIT_ENDING.sub(".gguf", name).removesuffix(".gguf") for name in sizes if name.endswith(".gguf")}
    models = {stem for stem in stems.values() if "mmproj" not in stem.lower()}
    found = {stem for stem in models if re.search(rf"(^|[-._/]){re.escape(wanted)}$", stem, re.IGNORECASE)}
    if len(found) != 1:
        raise WinnowError(
            f"compare={given}: {len(found) or 'none'} of its files' names end in {wanted}. After the colon, give the "
            f"end of one of: {', '.join(sorted(found or models)) or 'it has no GGUF file'}."
        )
    return commit, {name: sizes[name] for name, stem in stems.items() if stem in found}
