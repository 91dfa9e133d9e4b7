"""Distillation follows the gradient that stock transformers gives, and its scales help the file in llama-server."""

import numpy as np
import pytest
import torch

from winnow.prune.methods.calibration import Weighted
from winnow.quantise import distil
from winnow.quantise.llama_cpp import rounding
from winnow.quantise.llama_cpp.scales import GgufStudent, distil_scales
from winnow.store.saves import Saves

import gguf_models
import tiny
from gguf_models import FAMILIES, needs_llama_cpp
from gguf_rounding import OTHER_TOKENS, TOKENS, kl_of, rounded, values

FEW = tiny.tokens([16] * 6 + [9, 12])


def random_factors(student, spread):
    generator = torch.Generator().manual_seed(0)
    return [
        {path: (spread * torch.randn(shape, generator=generator)).exp() for path, shape in layer.items()}
        for layer in student.rows
    ]


class Misscaled:
    """Is a student whose matrices are the original's, but with each row off by a few percent."""

    error = 1.0

    def __init__(self, folder, spread=0.1):
        self.runner = tiny.runner(folder, batch_tokens=48)
        self.rows = [self._shapes(index) for index in range(self.runner.depth)]
        self.wrong = random_factors(self, spread)

    def _shapes(self, index):
        layer = self.runner.build_layer(index)
        names = [name for name, _ in layer.named_parameters() if name.endswith(("_proj", "_proj.weight"))]
        return {name: self.matrix(layer, name).shape[:-1] for name in names}

    def matrix(self, layer, path):
        matrix = layer.get_parameter(path)
        return matrix.mT if matrix.ndim == 3 and self.runner.experts_of(layer).is_transposed else matrix

    def layer(self, index, factors):
        layer = self.runner.build_layer(index)
        for path, wrong in self.wrong[index].items():
            self.matrix(layer, path).mul_((wrong * factors[path])[..., None])
        return layer


def tuned(student, data=None, saves=None):
    return distil.distil(student, student.runner, data or Weighted.evenly(TOKENS), saves or Saves(), "distil")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", tiny.slow("glm4_moe")])
def test_the_gradient_is_that_of_the_weighted_kl_in_stock_transformers(model_type):
    student, model = Misscaled(tiny.shared(model_type)), tiny.load(tiny.shared(model_type))
    data = Weighted(FEW, FEW.attention_mask * torch.rand(8, 16, generator=torch.Generator().manual_seed(0)))
    lesson = next(distil._lessons(student.runner, data.take(torch.arange(8).repeat(4)), "lessons"))
    ids, ones = lesson.data.tokens.input_ids, random_factors(student, 0)
    found = [{path: torch.zeros(shape) for path, shape in layer.items()} for layer in student.rows]
    distil._add_gradients(student, ones, lesson, found)

    original, matrices = model(ids).logits.log_softmax(-1), []
    for layer, wrong in zip(model.model.layers, student.wrong, strict=True):
        for path, factors in wrong.items():
            student.matrix(layer, path).mul_(factors[..., None])
            matrices.append((layer, path))
    with torch.enable_grad():
        model.requires_grad_(True)
        kls = (original.exp() * (original - model(ids).logits.log_softmax(-1))).sum(-1)
        (total := (kls * lesson.data.weights).sum()).backward()
    assert distil._kl(student, ones, lesson) == pytest.approx((total / lesson.data.weights.sum()).item(), rel=1e-2)
    for (layer, path), ours in zip(matrices, (sums for each in found for sums in each.values()), strict=True):
        matrix = layer.get_parameter(path)
        is_transposed = matrix.ndim == 3 and student.runner.experts_of(layer).is_transposed
        expected = (matrix.grad * matrix).sum(1 if is_transposed else -1)
        assert (ours - expected).norm() < 0.01 * expected.norm(), path


def test_it_undoes_wrong_scales_and_keeps_none_that_do_harm(checkpoint):
    factors, before, after = tuned(Misscaled(checkpoint("qwen3")))
    assert factors and after < 0.7 * before
    factors, before, after = tuned(Misscaled(checkpoint("qwen3"), spread=1e-5), Weighted.evenly(FEW))
    assert factors is None and after > before


def test_a_gradient_that_is_not_finite_ends_it_with_a_warning(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(distil, "_add_gradients", lambda *given: next(iter(given[3][0].values())).fill_(torch.nan))
    factors, before, after = tuned(Misscaled(checkpoint("qwen3")), Weighted.evenly(FEW))
    assert factors is None and before == after and "ends after 0 steps" in caplog.text


def test_it_goes_on_at_its_step_with_the_same_result(checkpoint, tmp_path, monkeypatch):
    student, data, calls, add = Misscaled(checkpoint("qwen3")), Weighted.evenly(FEW), [], distil._add_gradients
    whole = tuned(student, data)

    def stopping_once(*arguments):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        add(*arguments)

    monkeypatch.setattr(distil, "_add_gradients", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        tuned(student, data, Saves(tmp_path, 0))
    assert tuned(student, data, Saves(tmp_path, 0))[1:] == whole[1:]
    assert len(calls) == 7 + 1
    next(tmp_path.glob("*.safetensors")).write_bytes(b"")
    assert tuned(student, data, Saves(tmp_path, 0))[1:] == whole[1:]
    assert len(calls) == 2 * 7 + 1


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_student_is_the_file_that_llama_server_runs(family, tmp_path):
    folder, path = gguf_models.shared(family), tmp_path / "a.gguf"
    factors, model = random_factors(student := GgufStudent(*rounded(folder, path)), 0.3), tiny.load(folder)
    for name, module in (("token_embd", model.get_input_embeddings()), ("output", model.lm_head)):
        module.weight.copy_(torch.from_numpy(values(path).get(f"{name}.weight", module.weight.numpy())))
    layers = model.get_submodule(student.runner.weights.architecture.stack)
    for index, layer in enumerate(layers):
        layer.load_state_dict(student.layer(index, factors[index]).state_dict())
    reference = model(OTHER_TOKENS.input_ids).logits.flatten(0, 1)
    unscaled = kl_of(path, reference)
    for index, of_layer in enumerate(factors):
        student.store(index, of_layer)
    assert kl_of(path, reference) < 0.25 * unscaled  # llama.cpp rounds the activations too


@needs_llama_cpp
@pytest.mark.slow
def test_the_file_gets_its_scales_once_and_is_not_rounded_again(tmp_path, monkeypatch):
    folder, path = gguf_models.shared("granite"), tmp_path / "a.gguf"

    def attempt(wrong_by=0):
        runner, *rest = rounded(folder, path, saves := Saves(tmp_path / "saves", 0))
        for index, factors in enumerate(random_factors(student := GgufStudent(runner, *rest), wrong_by)):
            student.store(index, factors)  # random weights leave little to learn otherwise
        return values(path), distil_scales(runner, *rest, runner, Weighted.evenly(TOKENS), saves, "distil")

    before, record = attempt(0.2)
    after, stored = values(path), path.read_bytes()
    assert not list(tmp_path.glob("saves/snapshot*")), "factors that a later attempt would apply again"
    assert record["is_applied"] and record["kl_after"] < record["kl_before"]
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {
        name for name, found in before.items() if (found.ndim > 1 and "attn_" in name) or "_exps" in name
    }
    monkeypatch.setattr(rounding, "round_layers", None)
    assert attempt()[1] == record and path.read_bytes() == stored
