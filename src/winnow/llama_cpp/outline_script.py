"""Run llama.cpp's converter up to the point where it would write tensors, and print what they would be.

    python outline_script.py CONVERTER FOLDER RESULT.json

The converter is lazy, so it has read no weight by then. This runs in a process apart, with the converter's copy of
`gguf`, and imports nothing of Winnow's.
"""

import json
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def main(converter: Path, folder: Path, result: Path) -> None:
    sys.path[:0] = [str(converter.parent), str(converter.parent / "gguf-py")]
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
    script = runpy.run_path(str(converter))
    if len(list(folder.iterdir())) == 2:  # the config and the weights, and so no tokenizer
        classes = [script["ModelBase"]]
        for model_class in classes:
            classes += model_class.__subclasses__()
            model_class.set_vocab = lambda _: None
    sys.argv = [str(converter), str(folder), "--outfile", str(result.with_suffix(".gguf")), "--outtype", "auto"]
    script["main"]()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
