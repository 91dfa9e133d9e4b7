"""Measure KL on the assistant's tokens alone, for the Granite checkpoints of the latest run in a results folder.

Granite's template opens every row with the same system prompt, which a refit memorises. This leaves it out.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch

from winnow.data.render import load_tokenizer
from winnow.data.tokens import Tokens
from winnow.evaluate.fidelity import divergence, final_states
from winnow.formats.weights import Weights
from winnow.runtime.compute import choose_compute
from winnow.runtime.runner import LayerRunner
from winnow.tensors.files import read_tensors


def predicts_answer(tokens: Tokens, opening: list[int], end_id: int) -> torch.Tensor:
    """Return, for each token that is not padding, whether the next belongs to an assistant's turn."""
    flags = []
    for ids, mask in zip(tokens.input_ids, tokens.attention_mask.bool(), strict=True):
        sequence, inside = ids[mask].tolist(), False
        for end, token in enumerate(sequence, 1):
            inside = sequence[:end][-len(opening) :] == opening or (inside and token != end_id)
            flags.append(inside)
    return torch.tensor(flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="the run's fidelity/*-original-*.safetensors")
    reference = parser.parse_args().reference
    results, (original, record) = reference.parents[1], read_tensors(reference)
    heldout = {key: Tokens.load(results / "heldout" / f"{key}.safetensors") for key in original}
    rows = []
    for model in pd.read_csv(results / "summary.csv").dropna(subset="checkpoint").itertuples():
        weights, tokenizer = Weights(results / model.checkpoint), load_tokenizer(results / model.checkpoint, False)
        compute = choose_compute(record["dtype"], weights.layout.parameters, record["dtype"])
        runner = LayerRunner(weights, compute, results / "scratch")
        opening = tokenizer.encode("<|start_of_role|>assistant<|end_of_role|>", add_special_tokens=False)
        rows.append({"ratio": model.ratio, "method": model.method})
        for key, states in final_states(runner, heldout, model.method).items():
            chosen = predicts_answer(heldout[key], opening, tokenizer.eos_token_id)
            rows[-1][key.rpartition("-")[0]] = divergence(runner, original[key][chosen], states[chosen])["kl"]
    print(pd.DataFrame(rows).round(3).to_markdown(index=False))


if __name__ == "__main__":
    main()
