"""Compare Winnow's importance matrix with llama-imatrix's, by the answer KL of the GGUF file that each gives.

    python benchmarks/importance.py code.jsonl scratch

The rows have `instruction` and `output`. Both matrices see the same conversations in the chat template: Winnow as
token ids, and llama-imatrix as text. Files that are already in the folder are kept. The interval covers the choice of
answers, and not the luck of one rounding.
"""

import argparse
import json
import random
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from winnow.data.tokens import Tokens
from winnow.engine.compute import Compute
from winnow.engine.runner import LayerRunner
from winnow.evaluate.fidelity import final_states
from winnow.evaluate.servers.gguf_model import running_gguf
from winnow.model.checkpoint.weights import Weights
from winnow.quantise.llama_cpp.convert import convert, quantise
from winnow.quantise.llama_cpp.importance import write_importance
from winnow.quantise.llama_cpp.outline import read_outline
from winnow.quantise.llama_cpp.sizes import header_bytes, stock_types, tensor_bytes
from winnow.quantise.llama_cpp.tools import find_program, run_tool

LENGTH = 512  # llama-imatrix's default chunk


@contextmanager
def timed(label):
    started = time.monotonic()
    yield
    print(f"{label}: {time.monotonic() - started:.0f} s", flush=True)


def conversations(rows, tokenizer, tokens):
    """Take rows until they hold so many tokens. Return each one's ids, with the place where its answer starts."""
    taken = []
    for row in rows:
        question = [{"role": "user", "content": row["instruction"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": row["output"]}])["input_ids"]
        if len(ids) <= LENGTH and ids[: len(prompt)] == prompt:
            taken.append((ids, len(prompt)))
        if sum(len(ids) for ids, _ in taken) >= tokens:
            return taken
    raise SystemExit("The file has too few rows.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--type", default="Q2_K")
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--heldout-tokens", type=int, default=16384)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    model = Path(options.model if Path(options.model).is_dir() else snapshot_download(options.model))
    tokenizer, weights = AutoTokenizer.from_pretrained(model), Weights(model)
    runner = LayerRunner(weights, Compute(torch.device("cpu"), torch.float32, 4096, 3 * 10**9), folder)

    rows = [json.loads(line) for line in options.rows.read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    unused = iter(rows)
    heldout = conversations(unused, tokenizer, options.heldout_tokens)
    # Packed, as by default: each sequence starts with a conversation, and the last one in it is cut.
    calibration = [
        [token for ids, _ in conversations(unused, tokenizer, LENGTH) for token in ids][:LENGTH]
        for _ in range(options.tokens // LENGTH)
    ]
    print(f"{len(calibration)} calibration sequences of {LENGTH} tokens")

    converted, ours, theirs = folder / "converted.gguf", folder / "winnow.gguf", folder / "llama-imatrix.gguf"
    if not converted.exists():
        with timed("convert"):
            convert(model, converted, "benchmark")
    if not ours.exists():
        with timed("Winnow's matrix"):
            write_importance(runner, [(Tokens.padded(calibration, LENGTH, 0), 1)], ours)
    if not theirs.exists():
        (folder / "text.txt").write_text("".join(map(tokenizer.decode, calibration)) + "\n.", encoding="utf-8")
        files = ["-m", converted, "-f", folder / "text.txt", "-o", theirs]
        flags = f"-c {LENGTH} -t {options.threads} --parse-special --no-escape --no-ppl".split()
        with timed("llama-imatrix"):
            run_tool([find_program("llama-imatrix"), *files, *flags], "llama-imatrix failed.")

    tokens = Tokens.padded([ids for ids, _ in heldout], LENGTH, 0)
    original = final_states(runner, {"heldout": tokens}, "original")["heldout"].split([len(ids) for ids, _ in heldout])
    answers = [slice(start - 1, len(ids) - 1) for ids, start in heldout]  # the states that predict the answer's tokens
    counts, kl = torch.tensor([answer.stop - answer.start for answer in answers]), {}
    with timed("predicted size"):
        experts, outline = weights.architecture.experts, read_outline(weights.map, companions=model)
        types = stock_types(outline, [experts], [options.type])[options.type][experts]
        predicted = header_bytes(outline) + tensor_bytes(outline, types, experts)
    for matrix in (ours, theirs):
        if not (path := folder / f"{matrix.stem}-{options.type}.gguf").exists():
            with timed(f"quantise to {options.type}"):
                quantise(converted, matrix, options.type, path, options.threads)
        label = f"fidelity on {tokens.count} tokens"
        with timed(label), running_gguf(path, LENGTH, folder / "server.log", options.threads) as served:
            states = served.states(tokens).split([len(ids) for ids, _ in heldout])
        sums = []
        for answer, p, q in zip(answers, original, states, strict=True):
            log_p, log_q = runner.logits(p[answer]).log_softmax(-1), served.logits(q[answer]).log_softmax(-1)
            sums.append((log_p.exp() * (log_p - log_q)).sum())
        kl[matrix] = torch.stack(sums)
        print(
            f"{matrix.stem}: answer KL {kl[matrix].sum() / counts.sum():.4f} on {counts.sum()} tokens of {len(counts)} "
            f"answers; {path.stat().st_size} bytes, predicted {predicted}",
            flush=True,
        )
    draws = torch.randint(len(counts), (2000, len(counts)), generator=torch.Generator().manual_seed(0))
    low, high = (kl[ours][draws].sum(1) / kl[theirs][draws].sum(1)).quantile(torch.tensor([0.025, 0.975]))
    print(
        f"Winnow / llama-imatrix: {kl[ours].sum() / kl[theirs].sum():.3f} (95% over answers: {low:.3f} to {high:.3f})"
    )


if __name__ == "__main__":
    main()
