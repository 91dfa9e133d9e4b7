"""Turn a checkpoint into a GGUF file, and quantise that. This module imports no torch."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from winnow.errors import WinnowError
from winnow.model.checkpoint.headers import CONFIG, Header, companion_files
from winnow.model.tensors.names import INDEX, SINGLE_FILE
from winnow.quantise.formats import GGUF, find_format
from winnow.quantise.llama_cpp.tools import check_architecture, find_converter, find_program, run_tool
from winnow.store.files import whole_file

if TYPE_CHECKING:
    from winnow.model.checkpoint.weights import Weights

_CONVERTER_SCRIPT = (sys.executable, "-P", str(Path(__file__).with_name("converter_script.py")))
IMPORTANCE_NAME = "imatrix.gguf"  # as the quantised file's metadata gives it
MMPROJ = "--mmproj"  # the option with which the converter writes the towers in place of the text model

Overrides = dict[str, int | bool]  # metadata, by key


def convert(
    checkpoint: Path,
    path: Path,
    name: str,
    gguf_converter: str | Path | None = None,
    trust_remote_code: bool = False,
    options: Sequence[str] = (),
) -> None:
    """Write a checkpoint as a GGUF file in 16 bits, from which every type is made. `name` becomes `general.name`."""
    from winnow.model.checkpoint.weights import Weights
    from winnow.quantise.llama_cpp.files import open_gguf

    weights = Weights(checkpoint, trust_remote_code)
    with (
        whole_file(path) as partial,
        conversion_command("convert", weights, checkpoint, partial, name, gguf_converter) as words,
    ):
        run_tool([*words, *options], conversion_failure(checkpoint))
        open_gguf(partial)  # which finds a file that is cut short


@contextmanager
def conversion_command(
    job: str, weights: "Weights", companions: Path, path: Path, name: str, gguf_converter: str | Path | None
) -> Iterator[list[str | Path]]:
    """Yield the command that converts weights, which works until the block ends. The tokenizer is in `companions`."""
    from winnow.quantise.llama_cpp.mtp import converter_input

    check_architecture(converter := find_converter(gguf_converter), weights.config)
    config, names, has_mtp = converter_input(weights.map)
    headers = {name: header for name, header in weights.headers.items() if name in names}
    if job == "serve":
        headers = {name: replace(header, shard=SINGLE_FILE) for name, header in headers.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = converter_folder(Path(scratch), config, headers, companions, weights.trusts_code)
        if job == "serve":  # without room for the weights, so that reading any but on request would fail
            write_headers(folder / SINGLE_FILE, headers)
        else:
            for shard in {header.shard for header in headers.values()}:
                (folder / shard).symlink_to((weights.folder / shard).resolve())
        # The converter reads braces in the name of its output as a template.
        (output := Path(scratch) / "model.gguf").symlink_to(path.absolute())
        yield [*converter_command(job, converter, folder, output, headers, has_mtp), f"--model-name={name}"]


def conversion_failure(checkpoint: Path) -> str:
    return (
        f"llama.cpp's converter failed on {checkpoint}. Check the free disk space, or set gguf_converter to that of a "
        "later llama.cpp."
    )


def quantise(
    converted: Path,
    importance: Path | None,
    file_type: str,
    path: Path,
    threads: int,
    overrides: Overrides | None = None,
) -> None:
    """Write the file that `convert` made in one of llama.cpp's types, with `overrides` in its metadata."""
    format = find_format(file_type, GGUF)
    if importance is None and format.needs_data:
        raise WinnowError(
            f"format={format.name} needs an importance matrix. Give one, or choose a type with more bits."
        )
    # The converter keeps MXFP4 and NVFP4 experts as they are, and the user may ask for any type of those too.
    words: list[str | Path] = [find_program("llama-quantize"), "--allow-requantize", *override_options(overrides or {})]
    with tempfile.TemporaryDirectory() as scratch, whole_file(path) as partial:
        if importance:  # the metadata gets this path as it is given
            (Path(scratch) / IMPORTANCE_NAME).symlink_to(importance.absolute())
            words += ["--imatrix", IMPORTANCE_NAME]
        run_tool(
            [*words, converted.absolute(), partial.absolute(), format.name, str(threads)],
            f"format={format.name}: llama-quantize failed on {converted}. Check the free disk space, and that "
            "llama.cpp is no older than its converter. After changing the converter, delete that file.",
            Path(scratch),
        )


def override_options(overrides: Overrides) -> list[str]:
    """Return the options by which llama.cpp's programs change a file's metadata."""
    values = (f"{key}={type(value).__name__}:{json.dumps(value)}" for key, value in overrides.items())
    return [word for value in values for word in ("--override-kv", value)]


def converter_command(
    job: str, converter: Path, folder: Path, output: Path, headers: Mapping[str, Header], has_mtp: bool
) -> list[str | Path]:
    """Return the command for `converter_script.py`. It names the 16-bit type, since `auto` may keep FP8 as it is."""
    halves = [header for header in headers.values() if header.dtype in ("BF16", "F16")]
    dtype = max(halves, key=lambda header: header.size_bytes).dtype if halves else "F16"
    mtp = "mtp" if has_mtp else "no-mtp"
    return [*_CONVERTER_SCRIPT, job, converter, folder, output, mtp, f"--outtype={dtype.lower()}"]


def converter_folder(
    scratch: Path,
    config: dict[str, Any],
    headers: Mapping[str, Header],
    companions: Path | None,
    trust_remote_code: bool,
) -> Path:
    """Make a folder for the converter: the config, an index of `headers`, and links to the files without weights.

    The converter copies parts of the folder's name into the metadata, and runs some tokenizers' code unasked.
    """
    (folder := scratch / "model").mkdir()
    (folder / CONFIG).write_text(json.dumps({k: v for k, v in config.items() if k != "_name_or_path"}), "utf-8")
    (folder / INDEX).write_text(json.dumps({"weight_map": {name: h.shard for name, h in headers.items()}}), "utf-8")
    for name in companion_files(companions) if companions else ():
        if companions and name != CONFIG and (trust_remote_code or not name.endswith(".py")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to((companions / name).resolve())
    return folder


def write_headers(path: Path, headers: Mapping[str, Header]) -> dict[str, range]:
    """Write the start of a safetensors file, and return where each tensor's bytes would be."""
    places, end = {}, 0
    for name, header in headers.items():
        places[name], end = (end, end + header.size_bytes), end + header.size_bytes
    entries = {name: {"dtype": h.dtype, "shape": h.shape, "data_offsets": places[name]} for name, h in headers.items()}
    text = json.dumps(entries).encode()
    start = path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: range(start + first, start + last) for name, (first, last) in places.items()}
