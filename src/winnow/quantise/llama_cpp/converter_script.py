"""Run llama.cpp's converter, have it describe the tensors that it would write, or have it write them on request.

    python converter_script.py convert|outline|serve CONVERTER FOLDER OUTPUT mtp|no-mtp [the converter's options]

This runs in a process apart, with the converter's copy of `gguf`, and imports nothing of Winnow's.
"""

import json
import os
import runpy
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

# While it serves, it waits for its input after each line that starts so: for a tensor's name, or a stored one's bytes.
WAITING = "winnow: waiting for "
READY = f"{WAITING}the next tensor"


def main(job: str, converter: Path, folder: Path, output: Path, has_mtp: bool, options: list[str]) -> None:
    sys.path[:0] = [str(converter.parent), str(converter.parent / "gguf-py")]
    script = runpy.run_path(str(converter))
    script["ModelBase"].no_mtp = not has_mtp  # as `--no-mtp` does, which only some converters and classes accept
    _keep_config_keys(script["ModelBase"], folder)
    _decode_fp8_by_either_name(script["ModelBase"])
    _read_only_indexed_tensors(folder)
    _score_tokens_by_merges(folder)
    if job == "outline":
        _describe_tensors(folder, output.with_suffix(".json"))
        if len(list(folder.iterdir())) == 3:  # the config, the index and the weights, and so no tokenizer
            _skip_tokenizer(script["ModelBase"])
    else:
        _check_writes()
    if job == "serve":
        _ask_for_weights(folder)
        _write_on_request()
    sys.argv = [str(converter), str(folder), "--outfile", str(output), *options]
    script["main"]()


def _keep_config_keys(base: Any, folder: Path) -> None:
    """Give the converter the keys of config.json that transformers drops in reading it, such as `global_head_dim`."""
    load, written = base.load_hparams, json.loads((folder / "config.json").read_bytes())

    def load_all(*arguments: Any, **options: Any) -> dict[str, Any]:
        config = written | load(*arguments, **options)
        if isinstance(written.get("text_config"), dict):
            config["text_config"] = written["text_config"] | config["text_config"]
        return config

    base.load_hparams = staticmethod(load_all)


def _decode_fp8_by_either_name(base: Any) -> None:
    """Give vLLM's FP8 scales the name by which the converter decodes them, and drop those of activations."""
    decode = base.dequant_model

    def decode_renamed(model: Any) -> None:
        if (model.hparams.get("quantization_config") or {}).get("quant_method") == "fp8":
            model.model_tensors = {
                f"{name}_inv" if name.endswith(".weight_scale") else name: tensor
                for name, tensor in model.model_tensors.items()
                if not name.endswith((".input_scale", ".k_scale", ".v_scale", ".kv_scale"))
            }
        decode(model)

    base.dequant_model = decode_renamed


def _read_only_indexed_tensors(folder: Path) -> None:
    """Hide each tensor that the index does not put in its shard."""
    import gguf

    shards = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]

    class Indexed(gguf.utility.SafetensorsLocal):
        def __init__(self, filename: Path) -> None:
            super().__init__(filename)
            self.tensors = {name: tensor for name, tensor in self.tensors.items() if shards.get(name) == filename.name}

    gguf.utility.SafetensorsLocal = Indexed  # type: ignore[misc]


def _score_tokens_by_merges(folder: Path) -> None:
    """Rank tokens as tokenizer.json does. Without tokenizer.model, the converter gives all one score to merge by."""
    import gguf

    @cache
    def scores() -> dict[int, float]:
        model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
        tokens = ("".join(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"])
        return {model["vocab"][token]: -float(rank) for rank, token in enumerate(dict.fromkeys(tokens))}

    def score(self: Any, token_id: int) -> float:
        return scores().get(token_id, -float(len(scores())))

    gguf.LlamaHfVocab.get_token_score = score  # type: ignore[method-assign]


def _check_writes() -> None:
    """Raise when a tensor is not all in the file. On a full disk, numpy loses an array's last bytes without a word."""
    import gguf

    pad = gguf.GGUFWriter.write_padding  # which follows each tensor

    def checked(writer: Any, file: Any, *arguments: Any, **options: Any) -> None:
        file.flush()
        if os.fstat(file.fileno()).st_size < file.tell():
            raise OSError("The disk is full, and took only a part of a tensor.")
        pad(writer, file, *arguments, **options)

    gguf.GGUFWriter.write_padding = checked  # type: ignore[method-assign, assignment]


def _ask_for_weights(folder: Path) -> None:
    """Make the converter read each stored tensor from its input. The folder's file has only their headers."""
    import gguf

    names = _stored_names(folder)

    def asked_for(tensor: Any) -> np.ndarray:
        print(f"\n{WAITING}{names[tensor.data_range.offset]}", flush=True)
        data = np.empty(tensor.data_range.size, np.uint8)
        if sys.stdin.buffer.readinto(data.data) != len(data):  # type: ignore[union-attr]
            raise EOFError("Winnow has stopped sending weights.")
        return data

    gguf.utility.LocalTensor.mmap_bytes = asked_for  # type: ignore[method-assign, assignment]


def _stored_names(folder: Path) -> dict[int, str]:
    """Return the names of the stored tensors, by their offsets."""
    import gguf

    stored = gguf.utility.SafetensorsLocal(folder / "model.safetensors").tensors
    return {tensor.data_range.offset: name for name, tensor in stored.items()}


def _write_on_request() -> None:
    """Make the converter leave a hole for each tensor, and fill those that the lines of its input name, once each."""
    import gguf

    def serve(writer: Any, **_: Any) -> None:
        writer.write_ti_data_to_file()
        writer.write_padding(file := writer.fout[0], file.tell())
        places, end = {}, file.tell()
        for name, info in writer.tensors[0].items():
            places[name], end = (end, info), end + writer.ggml_pad(info.nbytes, writer.data_alignment)
        file.truncate(end)
        while True:
            file.flush()
            print(f"\n{READY}", flush=True)
            if not (name := sys.stdin.buffer.readline().decode().rstrip("\n")):
                return
            start, info = places.pop(name)
            file.seek(start)
            # Not by numpy's `tofile`, which may lose its last bytes on a full disk.
            file.write(np.ascontiguousarray(gguf.LazyNumpyTensor.to_eager(info.tensor)).data)
            info.tensor = None

    gguf.GGUFWriter.write_tensors_to_file = serve  # type: ignore[method-assign, assignment]


def _skip_tokenizer(base: Any) -> None:
    write = base.write

    def write_without(model: Any) -> None:
        model.set_vocab = lambda: None
        write(model)

    base.write = write_without


def _describe_tensors(folder: Path, result: Path) -> None:
    """Make the converter write `result` in place of the tensors. It is lazy, so it has read no weight by then."""
    import gguf

    names = _stored_names(folder)

    def sources(value: Any) -> Iterator[str]:
        """Yield the stored tensors that a lazy tensor would be computed from."""
        if isinstance(value, gguf.utility.LocalTensor):
            yield names[value.data_range.offset]
        elif isinstance(value, gguf.LazyBase):
            yield from sources(value._args)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from sources(item)

    def describe(writer: Any, **_: Any) -> None:
        writer.write_ti_data_to_file()
        writer.write_padding(writer.fout[0], writer.fout[0].tell())
        outline = {
            "data_bytes": sum(writer.ggml_pad(i.nbytes, writer.data_alignment) for i in writer.tensors[0].values()),
            "architecture": writer.arch,
            "settings": [
                (key, field.value, field.type, field.sub_type)
                for key, field in writer.kv_data[0].items()
                if key.startswith(f"{writer.arch}.")
            ],
            "tensors": [
                (name, list(map(int, info.shape)), info.dtype.name, sorted(set(sources(info.tensor))))
                for name, info in writer.tensors[0].items()
            ],
        }
        result.write_text(json.dumps(outline, default=lambda array: array.tolist()), encoding="utf-8")

    gguf.GGUFWriter.write_tensors_to_file = describe  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]), sys.argv[5] == "mtp", sys.argv[6:])
