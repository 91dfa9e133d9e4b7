"""Run llama.cpp's converter, or only have it describe the tensors that it would write.

    python converter_script.py convert|outline CONVERTER FOLDER OUTPUT [the converter's options]

This runs in a process apart, with the converter's copy of `gguf`, and imports nothing of Winnow's.
"""

import json
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def main(job: str, converter: Path, folder: Path, output: Path, options: list[str]) -> None:
    sys.path[:0] = [str(converter.parent), str(converter.parent / "gguf-py")]
    script = runpy.run_path(str(converter))
    _keep_config_keys(script["ModelBase"], folder)
    if job == "outline":
        _describe_tensors(folder, output.with_suffix(".json"))
        if len(list(folder.iterdir())) == 2:  # the config and the weights, and so no tokenizer
            _skip_tokenizer(script["ModelBase"])
    sys.argv = [str(converter), str(folder), "--outfile", str(output), "--outtype", "auto", *options]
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


def _skip_tokenizer(base: Any) -> None:
    write = base.write

    def write_without(model: Any) -> None:
        model.set_vocab = lambda: None
        write(model)

    base.write = write_without


def _describe_tensors(folder: Path, result: Path) -> None:
    """Make the converter write `result` in place of the tensors. It is lazy, so it has read no weight by then."""
    import gguf

    stored = gguf.utility.SafetensorsLocal(folder / "model.safetensors").tensors
    names = {tensor.data_range.offset: name for name, tensor in stored.items()}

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
        outline = {
            "header_bytes": writer.fout[0].tell(),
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
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]), sys.argv[5:])
