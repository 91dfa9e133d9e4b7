import json
import random
import subprocess

import gguf
import numpy as np
import pytest
import torch

from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.quantise.llama_cpp.convert import quantise
from winnow.quantise.llama_cpp.importance import LEAST_TOKENS, write_importance
from winnow.quantise.memory import importance_budget
from winnow.store.saves import Saves

import gguf_models
import tiny
from gguf_models import CONVERTER, FAMILIES, needs_llama_cpp

pytestmark = needs_llama_cpp

CHUNK = 64


def read(path):
    """Return the sums [M, N] and the counts [M] of each matrix."""
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    counts = {name: tensors[f"{name}.counts"].flatten() for name in names}
    return {name: (tensors[f"{name}.in_sum2"].reshape(len(counts[name]), -1), counts[name]) for name in names}


def measured(family, sources, path, saves=None, **machine):
    write_importance(tiny.runner(gguf_models.shared(family), **machine), sources, path, saves, CONVERTER)
    return read(path)


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        for ours, theirs in zip(first[name], second[name], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("family", [name if name == "granite" else tiny.slow(name) for name in FAMILIES])
def test_the_matrix_is_that_of_llama_imatrix(family, tmp_path, caplog):
    (text := tmp_path / "text").write_text("".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=8 * CHUNK)))
    given = ["-m", gguf_models.converted(family), "-f", text]
    ids = json.loads(subprocess.run(["llama-tokenize", *given, "--ids"], capture_output=True, check=True).stdout)
    flags = f"-c {CHUNK} -b {CHUNK} -t 1 --no-ppl".split()
    subprocess.run(["llama-imatrix", *given, "-o", tmp_path / "theirs.gguf", *flags], capture_output=True, check=True)
    chunks = torch.tensor(ids[: 8 * CHUNK]).view(8, CHUNK)
    if len(ids) > 8 * CHUNK:  # llama.cpp adds BOS for this tokenizer, and then puts it first in every chunk
        chunks[:, 0] = ids[0]

    ours = measured(family, [(Tokens.padded(chunks.tolist(), CHUNK + 5, 1), 1)], tmp_path / "ours.gguf")

    theirs = read(tmp_path / "theirs.gguf")
    assert ours.keys() == theirs.keys()
    assert "could not be measured" not in caplog.text
    for name, (sums, counts) in theirs.items():
        our_sums, our_counts = ours[name]
        assert our_sums.size == sums.size, name
        if "_exps" in name:  # rounding swaps a few nearly tied experts
            assert np.abs(our_counts - counts.clip(LEAST_TOKENS)).sum() <= 0.02 * counts.sum(), name
            our_sums, sums = our_sums[counts >= LEAST_TOKENS], sums[counts >= LEAST_TOKENS]
        else:
            assert set(our_counts) == set(counts), name
        if "attn_v_b" not in name:  # which has a stand-in
            error = np.abs(our_sums.flatten() - sums.flatten()).sum() / sums.sum()
            assert error < (0.03 if "_exps" in name else 0.01), name


def test_an_expert_that_gets_no_token_is_measured_on_others(tmp_path):
    tokens = tiny.tokens([3])
    entries = measured("granite", [(tokens, 1)], tmp_path / "ours.gguf")

    model, seen = tiny.load(gguf_models.shared("granite")), []
    experts = tiny.moe_blocks(model)[0][1]
    experts.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments))
    model(tokens.input_ids)
    inputs, unrouted = seen[0], min(set(range(12)) - set(seen[1].flatten().tolist()))
    gate, up = (inputs[1:] @ experts.gate_up_proj[unrouted].T).chunk(2, -1)
    for name, rows in (("gate", inputs), ("up", inputs), ("down", torch.nn.functional.silu(gate) * up)):
        sums, counts = entries[f"blk.0.ffn_{name}_exps.weight"]
        assert counts.tolist() == [LEAST_TOKENS] * 12
        np.testing.assert_allclose(sums[unrouted] / LEAST_TOKENS, rows.square().mean(0), rtol=1e-3, atol=1e-7)


def test_a_weight_counts_a_source_that_often_and_padding_never(tmp_path):
    first, second = tiny.tokens([40, 9, 33]), tiny.tokens([20, 31], seed=1)
    weighted = measured("granite", [(first, 2), (second, 1), (tiny.tokens([9]), 0)], tmp_path / "a.gguf")
    wider = tiny.tokens([40, 9, 33], width=50)
    assert_same(
        weighted, measured("granite", [(wider, 1), (second, 1), (first, 1)], tmp_path / "b.gguf", batch_tokens=999)
    )
    assert weighted["blk.1.attn_q.weight"][1] == [2 * 82 + 51]
    with pytest.raises(WinnowError, match="source_weights"):
        measured("granite", [(first, 0)], tmp_path / "c.gguf")


@pytest.mark.parametrize("is_resident", [True, False])
def test_a_stopped_pass_goes_on_from_its_save(is_resident, tmp_path, monkeypatch):
    folder, sources = gguf_models.shared("granite"), [(tiny.tokens([40, 9, 33]), 1), (tiny.tokens([20], seed=1), 3)]
    memory = 10**9 if is_resident else tiny.too_little_memory(folder)

    def attempt(most_passes):
        runner, passes = tiny.runner(folder, memory_bytes=memory), []
        through = runner.through

        def counted(*arguments):
            if len(passes) == most_passes:
                raise KeyboardInterrupt
            passes.append(arguments)
            return through(*arguments)

        monkeypatch.setattr(runner, "through", counted)
        write_importance(runner, sources, tmp_path / "resumed.gguf", Saves(tmp_path / "saves", 0), CONVERTER)
        assert runner.is_resident == is_resident
        return len(passes)

    with pytest.raises(KeyboardInterrupt):
        attempt(2 if is_resident else 5)
    assert not (tmp_path / "resumed.gguf").exists()
    assert attempt(None) == (2 if is_resident else 4)
    assert_same(read(tmp_path / "resumed.gguf"), measured("granite", sources, tmp_path / "whole.gguf"))
    needs = importance_budget(tiny.weights(folder).layout, tiny.compute().machine, tokens=140, seq_len=40).needs
    assert 1 <= needs.output_bytes / (tmp_path / "whole.gguf").stat().st_size < 1.5


@pytest.mark.slow
def test_a_layer_for_multi_token_prediction_does_not_stop_a_type_that_needs_a_matrix(tmp_path):
    folder = gguf_models.with_mtp(tmp_path / "model")
    write_importance(tiny.runner(folder), [(tiny.tokens([30]), 1)], tmp_path / "matrix.gguf", None, CONVERTER)
    gguf_models.convert(folder, tmp_path / "model.gguf", "glm", CONVERTER)
    quantise(tmp_path / "model.gguf", tmp_path / "matrix.gguf", "Q2_K_S", tmp_path / "small.gguf", 1)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "small.gguf").tensors}
    assert types["blk.2.ffn_up_exps.weight"] == "Q2_K"
