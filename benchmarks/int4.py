"""Compare Winnow's `int4` with plain rounding and with llm-compressor's GPTQ, on Granite with no experts removed.

All use W4A16 in groups of 128, the same tokens and float32. KL is measured in stock transformers, on the assistant's
tokens of held-out rows. With `--layers`, only the first layers are quantised, and the KL is still the whole model's.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

from winnow.data.tokens import Tokens
from winnow.engine.compute import choose_compute
from winnow.engine.runner import LayerRunner
from winnow.model.checkpoint.weights import Weights
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.containers.write import write_quantised
from winnow.store.saves import Saves

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
GROUP = 128
Exchange = tuple[list[int], int]  # its tokens, and where the answer starts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with `instruction` and `output`")
    parser.add_argument("--model", type=Path, help=f"the folder of a Granite MoE other than {MODEL}")
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="the Python of an environment that has it")
    parser.add_argument("--experts-see", nargs="+", choices=("all", "routed"), default=["all"], help="its two modes")
    parser.add_argument("--formats", nargs="+", default=["int4"], help="Winnow's rows")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--sequences", type=int, default=128)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--heldout", type=int, default=64, help="rows")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def draw(options: argparse.Namespace, tokenizer: Any) -> tuple[Tokens, list[Exchange]]:
    """Return packed calibration sequences, and held-out exchanges from other rows."""
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(rows)

    def encode(row: dict[str, str]) -> Exchange:
        turns = [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["output"]}]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
        return tokenizer.apply_chat_template(turns)["input_ids"][:-1][: options.length], len(prompt)

    exchanges = ((ids, start) for ids, start in map(encode, rows) if start < len(ids))
    heldout, packed = [next(exchanges) for _ in range(options.heldout)], []
    while len(packed) < (count := options.sequences * options.length):
        packed += next(exchanges)[0]
    ids = torch.tensor(packed[:count]).view(options.sequences, -1)
    return Tokens(ids, torch.ones_like(ids)), heldout


def load(folder: Path | str, device: str, **options: Any) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=device, **options)
    return torch.nn.Module.float(model).requires_grad_(False)  # NVFP4 experts are decoded to bfloat16


def round_plainly(model: Any) -> Any:
    """Round to the nearest step, with compressed-tensors' default scale."""
    for name, matrix in model.named_parameters():
        if "_proj" in name:
            groups = matrix.unflatten(-1, (-1, GROUP))
            steps = (groups.abs().amax(-1, keepdim=True) / 7.5).clamp(min=1e-12)
            groups.copy_((groups / steps).round().clamp(-8, 7) * steps)
    return model


def run_rival(options: argparse.Namespace, scratch: Path, experts_see: str) -> tuple[Any, list[float]]:
    """Return the model with llm-compressor's matrices, and its wall and processor seconds."""
    script, output = Path(__file__).with_name("int4_llm_compressor.py"), scratch / "rival.safetensors"
    arguments = [scratch / "cut", scratch / "tokens.safetensors", options.device, experts_see, output]
    done = subprocess.run([options.llm_compressor, script, *arguments], stdout=subprocess.PIPE, text=True, check=True)
    model, rounded = load(scratch / "cut", options.device), load_file(output)
    for name, matrix in model.named_parameters():
        experts, _, kind = name.rpartition(".")
        if matrix.ndim == 3:
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            for expert, values in enumerate(matrix):
                values.copy_(torch.cat([rounded.pop(f"{experts}.{expert}.{part}") for part in parts]))
        elif "_proj" in name:
            matrix.copy_(rounded.pop(name.removesuffix(".weight")))
    assert not rounded, f"llm-compressor also quantised {list(rounded)}"
    return model, [float(seconds) for seconds in done.stdout.splitlines()[-1].split()]


def run_winnow(options: argparse.Namespace, scratch: Path, tokens: Tokens, format: str) -> tuple[Any, list[float]]:
    """Return the written checkpoint as stock transformers loads it, and the seconds with reading and writing."""
    weights, folder = Weights(scratch / "cut"), scratch / format
    compute = choose_compute("float32", weights.layout.parameters, "float32", options.device)
    runner = LayerRunner(weights, compute, scratch / "offloaded")
    started = time.perf_counter(), time.process_time()
    write_quantised(runner, format, [Weighted.evenly(tokens)], folder, Saves())
    seconds = [time.perf_counter() - started[0], time.process_time() - started[1]]
    return load(folder, options.device, quantization_config=CompressedTensorsConfig(dequantize=True)), seconds


def answer_log_probabilities(first: Any, rest: Any, exchange: Exchange) -> Tensor:
    """Run the layers of `first`, and then those of `rest`, which is the original less its first layers."""
    ids, streams = torch.tensor([exchange[0][:-1]], device=rest.device), []
    with (
        first.model.layers[0].register_forward_pre_hook(lambda _, arguments: streams.append(arguments[0])),
        first.model.layers[-1].register_forward_hook(lambda *call: streams.append(call[-1])),
    ):
        first.model(ids, use_cache=False)
    # A checkpoint may scale its stream, and `rest` multiplies what it is given as it does embeddings.
    stream = streams[1] * (rest.get_input_embeddings()(ids).norm() / streams[0].norm())
    answer = ids.shape[1] - exchange[1] + 1
    return rest(inputs_embeds=stream, use_cache=False, logits_to_keep=answer).logits[0].log_softmax(-1)


def main() -> None:
    options = parse_arguments()
    folder = options.model or snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    tokens, heldout = draw(options, tokenizer := AutoTokenizer.from_pretrained(folder))
    rest = load(folder, options.device)
    rest.model.layers = rest.model.layers[options.layers :]
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=options.layers).save_pretrained(scratch / "cut")
        tokenizer.save_pretrained(scratch / "cut")
        tokens.save(scratch / "tokens.safetensors")
        cut = load(scratch / "cut", options.device)
        reference = [answer_log_probabilities(cut, rest, exchange).cpu() for exchange in heldout]

        def measure(method: str, model: Any, seconds: list[float]) -> None:
            found = (answer_log_probabilities(model, rest, exchange).cpu() for exchange in heldout)
            sums = torch.stack([(p.exp() * (p - q)).sum() for p, q in zip(reference, found, strict=True)])
            counts = torch.tensor([len(p) for p in reference])
            kl = float(sums.sum() / counts.sum())
            error = float((sums - kl * counts).std() * len(sums) ** 0.5 / counts.sum())  # over rows
            rows.append({"method": method, "answer KL": kl, "standard error": error})
            rows[-1] |= {"× plain": kl / rows[0]["answer KL"], "seconds": seconds[0], "processor seconds": seconds[1]}
            print(rows[-1], flush=True)

        measure("plain rounding", round_plainly(cut), [float("nan")] * 2)
        for format in options.formats:
            measure(f"Winnow {format}", *run_winnow(options, scratch, tokens, format))
        for experts_see in options.experts_see if options.llm_compressor else ():
            measure(f"llm-compressor, {experts_see} tokens", *run_rival(options, scratch, experts_see))
    print(f"{options.layers} layers, {tokens.count} calibration tokens, {sum(map(len, reference))} answer tokens")
    print(pd.DataFrame(rows).to_markdown(index=False, floatfmt=".3g"))


if __name__ == "__main__":
    main()
