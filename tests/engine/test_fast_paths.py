"""What makes Winnow fast changes no result. A CPU runs the accelerators' code here."""

import gc
import logging
import shutil
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from winnow.engine import backends, compiling
from winnow.engine.budget import bytes_per_token
from winnow.engine.compute import Compute
from winnow.engine.experts import is_packed
from winnow.engine.layers import LayerLoader
from winnow.evaluate.fidelity import final_states
from winnow.evaluate.inference import load
from winnow.evaluate.inference.decode import replay, rows, schedule
from winnow.evaluate.inference.decode.drafts import Sampler
from winnow.evaluate.inference.load import load_model, with_batch
from winnow.model.architecture.layout import Shape
from winnow.model.checkpoint.weights import Weights
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.prune.observe import observer, watch
from winnow.prune.refit.layers import refit_layers

import planning
import tiny
from peak_memory import PeakMemory

TOKENS = tiny.tokens([16, 3, 9, 1, 12, 16, 16])
PROMPTS = [list(range(start, start + length)) for start, length in [(3, 9), (20, 2), (40, 14), (60, 5), (80, 13)]]


def observed(runner, tokens=TOKENS, **options):
    seen = observer.observe(runner, [tokens], 20, 0, **options)
    return {layer.layer: (vars(layer.statistics), vars(layer.probe)) for layer in seen}


@pytest.fixture
def compiler(request, monkeypatch):
    """Return the graphs that are compiled. By default they pass all of torch's compiler but its code generation."""
    graphs, backend = [], torch._dynamo.lookup_backend(getattr(request, "param", "aot_eager"))

    def counted(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs)

    monkeypatch.setattr(compiling, "BACKEND", counted)
    compiling.compiled.cache_clear()
    torch.compiler.reset()
    yield graphs
    compiling.compiled.cache_clear()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "llama4_text", "nemotron_h"])
def test_grouped_statistics_equal_those_taken_expert_by_expert(model_type, monkeypatch):
    runner = tiny.runner(tiny.shared(model_type))
    expected = observed(runner)
    monkeypatch.setattr(observer, "fastest_measure", lambda *_: watch.grouped_measure)
    monkeypatch.delattr(watch, "measure_by_expert")  # a fallback to it would agree whatever the grouped code does
    assert_close(observed(runner), expected, rtol=1e-4, atol=1e-4)


def test_experts_that_no_grouped_kernel_takes_run_one_by_one(monkeypatch, caplog):
    folder = tiny.shared("qwen3_moe", moe_intermediate_size=20)
    runner = tiny.runner(folder, dtype=torch.bfloat16)
    expected, experts = observed(runner), runner.experts_of(runner.layer(0))
    monkeypatch.setattr(observer, "fastest_measure", lambda *_: watch.grouped_measure)
    assert_close(observed(runner), expected, rtol=0, atol=0)
    hidden = torch.randn(2, runner.weights.layout.width, generator=torch.Generator().manual_seed(0)).bfloat16()
    routing = torch.tensor([[1, 2], [5, 1]]), torch.tensor([[0.75, 0.25], [0.5, 1.0]])
    stock = tiny.load(folder).model.layers[0].mlp.experts(hidden.float(), *routing)
    assert (backends._grouped(experts, hidden, *routing) - stock).norm() < 0.02 * stock.norm()  # bfloat16's rounding
    assert caplog.text.count("run one by one") == 1


def assert_compiling_changes_no_statistics(depth):
    runner, tokens = (
        tiny.runner(tiny.shared("qwen3_moe", num_hidden_layers=depth), dtype=torch.bfloat16),
        tiny.tokens([16] * 8),
    )
    expected, found = observed(runner, tokens), observed(runner, tokens, compiles=True)
    assert_close(found[0], expected[0], rtol=0.03, atol=0.03)
    assert torch.equal(found[0][0]["count"], expected[0][0]["count"])


def test_compiled_layers_give_the_same_statistics_and_share_their_graphs(compiler, caplog):
    counts = []
    for depth in (2, 6):
        assert_compiling_changes_no_statistics(depth)
        counts.append(len(compiler))
    assert 3 <= counts[0] == counts[1] and "can't be compiled" not in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch's compiler needs a C++ compiler")
@pytest.mark.parametrize("compiler", [compiling.BACKEND], indirect=True)
def test_generated_kernels_give_the_same_statistics(compiler, caplog):
    runner, tokens = tiny.runner(tiny.shared("qwen3_moe", num_hidden_layers=2)), tiny.tokens([16] * 8)
    assert_close(observed(runner, tokens), observed(runner, tokens, compiles=True), rtol=1e-4, atol=1e-4)
    assert len(compiler) >= 3 and "can't be compiled" not in caplog.text


def test_a_compiler_that_fails_leaves_the_plain_path_and_a_warning(checkpoint, compiler, monkeypatch, caplog):
    monkeypatch.setattr(compiling, "BACKEND", lambda *_: 1 / 0)
    runner = tiny.runner(checkpoint("granite"))
    assert_close(observed(runner), observed(runner, compiles=True), rtol=1e-4, atol=1e-4)
    assert caplog.text.count("Attention.forward can't be compiled") == 1


def run_out_of_memory(monkeypatch, most_sequences):
    """Make larger batches fail in their middle, when the second layer has run its experts."""
    build, failures = LayerLoader.build, []

    def fail(_, __, output):
        if len(output[0] if isinstance(output, tuple) else output) > most_sequences:
            failures.append(1)
            raise torch.OutOfMemoryError

    def built(self, index, *arguments):
        layer = build(self, index, *arguments)
        layer.register_forward_hook(fail if index == 1 else lambda *_: None)
        return layer

    monkeypatch.setattr(LayerLoader, "build", built)
    return failures


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize("model_type", ["granitemoe", tiny.slow("glm_moe_dsa")])
def test_running_out_of_memory_halves_the_batch_and_counts_no_token_twice(model_type, is_resident, monkeypatch):
    folder = tiny.shared(model_type)
    machine = {"batch_tokens": 1000} | ({} if is_resident else {"memory_bytes": tiny.too_little_memory(folder)})
    planned = planning.plan(folder, planning.evidence(folder, TOKENS), "reap", 4)
    sequences = split_sequences([Weighted.evenly(tiny.tokens([40, 64] * 4))], 10**6, 0)

    def work():
        refits = refit_layers(tiny.runner(folder, **machine), planned, *sequences)
        states = final_states(tiny.runner(folder, **machine), {"text": TOKENS}, "test")
        return observed(tiny.runner(folder, **machine)), states, {index: tensors for index, tensors, _ in refits}

    expected, failures = work(), run_out_of_memory(monkeypatch, 2)
    assert_close(work(), expected, rtol=1e-3, atol=1e-4)
    assert len(failures) == 6  # from 7 sequences to 3 to 1, in each of the three


def test_one_sequence_that_does_not_fit_is_an_error(checkpoint, monkeypatch):
    run_out_of_memory(monkeypatch, 0)
    with pytest.raises(torch.OutOfMemoryError):
        observed(tiny.runner(checkpoint("granite")))


def decoded(model, temperature=0):
    sampler = Sampler(lambda ids: ids[-1] % 9 == 0, 14, temperature)
    drafts = [sampler.begin(prompt, seed, []) for seed, prompt in enumerate(PROMPTS)]
    assert len(list(schedule.complete(model, drafts, sampler, cache_tokens=1000, batch_tokens=100))) == len(drafts)
    return [draft.tokens for draft in drafts]


def test_generation_goes_on_after_running_out_of_memory(checkpoint, caplog):
    model, calls = load_model(Weights(checkpoint("qwen3")), tiny.compute()), []
    expected = decoded(model, temperature=1)

    def fail(_, arguments, __):
        calls.append(1)
        if len(calls) > 3 and len(arguments[0]) > 2:
            raise torch.OutOfMemoryError

    model.model.layers[1].register_forward_hook(fail)
    assert decoded(model, temperature=1) == expected and "Out of memory" in caplog.text


def can_pack(dtype):
    return torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@pytest.mark.parametrize("tokens", [3, 400], ids=["decoding", "prompts"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_experts_compute_what_stock_ones_do(any_checkpoint, tokens, dtype):
    ids = torch.randint(3, 100, (tokens, 1), generator=torch.Generator().manual_seed(0))
    model, stock = load_model(Weights(any_checkpoint), tiny.compute(dtype=dtype)), tiny.load(any_checkpoint).to(dtype)
    errors = (model(ids).logits - stock(ids).logits).float().norm(dim=-1) / stock(ids).logits.float().norm(dim=-1)
    assert errors.max() < 1e-5 if dtype == torch.float32 else errors.median() < 0.03  # rounding may reroute a token
    assert model.num_parameters() == stock.num_parameters()
    packed = {is_packed(experts) for _, experts in tiny.moe_blocks(model).values()}
    assert packed == {can_pack(dtype)}  # else this compares the plain path


def test_a_cpu_without_those_kernels_leaves_the_weights_as_they_are(checkpoint, monkeypatch):
    def refuse(_):
        raise RuntimeError("needs avx512bw")

    packed_model = load_model(Weights(checkpoint("qwen3")), tiny.compute())
    monkeypatch.setattr("winnow.engine.experts._packed", refuse)
    model = load_model(Weights(checkpoint("qwen3")), tiny.compute())
    packed = [is_packed(loaded.model.layers[0].mlp.experts) for loaded in (packed_model, model)]
    assert packed == [torch.backends.mkldnn.is_available(), False] and decoded(model) == decoded(packed_model)


def as_on_an_accelerator(folder, monkeypatch, capture):
    expected = decoded(load_model(Weights(folder), tiny.compute()))
    monkeypatch.setattr(load, "pack_experts", lambda *_: None)
    model = load_model(Weights(folder), tiny.compute())
    model.config._experts_implementation = "batched_mm"
    model.set_attn_implementation(model.config._attn_implementation.removeprefix("winnow_"))
    monkeypatch.setattr(rows, "device_capture", lambda _: capture)
    monkeypatch.setattr(replay, "_COLUMN_MULTIPLE", 10)
    return decoded(model), expected


@pytest.mark.parametrize("model_type", ["qwen3_moe", *map(tiny.slow, ["mixtral", "gpt_oss", "deepseek_v3"])])
def test_replayed_steps_give_the_same_answers(model_type, monkeypatch, caplog):
    """A traced graph stands in for a device's: it too holds no Python, and can't ask for a tensor's value."""
    replays = []

    def capture(step):
        graph = make_fx(lambda: step())()
        replays.append(0)

        def replay_graph():
            replays.append(1)
            return graph()

        return replay_graph

    with torch.no_grad():
        found, expected = as_on_an_accelerator(tiny.shared(model_type, num_hidden_layers=2), monkeypatch, capture)
    assert found == expected and "can't be replayed" not in caplog.text
    assert replays.count(1) == 13 and 2 <= replays.count(0) <= 5


@pytest.mark.parametrize("capture", [lambda step: 1 / 0, lambda step: lambda: -step()], ids=["fails", "is wrong"])
def test_a_graph_that_fails_leaves_the_plain_steps_and_a_warning(checkpoint, monkeypatch, caplog, capture):
    found, expected = as_on_an_accelerator(checkpoint("qwen3"), monkeypatch, capture)
    assert found == expected and caplog.text.count("can't be replayed") == 1


def test_graphs_are_tried_again_with_fewer_rows_after_running_out_of_memory(checkpoint, monkeypatch, caplog):
    captures = []

    def capture(step):
        captures.append(len(step()))
        if len(captures) == 1:
            raise torch.OutOfMemoryError
        return step

    found, expected = as_on_an_accelerator(checkpoint("qwen3"), monkeypatch, capture)
    assert found == expected and len(captures) > 1 and "can't be replayed" not in caplog.text
    assert max(captures[1:]) < captures[0]


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3", "gemma4_text"])
def test_the_cache_is_planned_at_the_size_that_transformers_gives_it(model_type):
    folder = tiny.shared(model_type)
    layers = tiny.load(folder)(torch.tensor([[5]]), use_cache=True).past_key_values.layers
    planned = schedule.cache_bytes_per_token(load_model(Weights(folder), tiny.compute()))
    assert planned == sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


def test_idle_devices_do_not_enlarge_the_batch_of_a_model_that_fits_on_one():
    qwen = load.Stored("bfloat16", 30 * 10**9, 0, None, Shape(2048, 32, 4, 128, 0, 128, 8, 768, 151936, True), None)
    gpu = Compute(torch.device("cuda"), torch.bfloat16, 0, 80 * 10**9)
    assert qwen.with_batch(replace(gpu, peers=(1, 2, 3))).batch_tokens == qwen.with_batch(gpu).batch_tokens


HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
SHAPES = {
    "many narrow experts": (
        "qwen3_moe",
        {"moe_intermediate_size": 48, "num_experts": 32, "num_experts_per_tok": 8},
    ),
    "few wide experts": ("mixtral", {"intermediate_size": 448, "head_dim": 16, "sliding_window": None}),
    "plain attention": ("gpt_oss", {"intermediate_size": 128, "num_experts_per_tok": 4, "head_dim": 24}),
}


@pytest.mark.parametrize("is_grouped", [False, True], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("name", SHAPES)
def test_the_memory_estimate_is_within_a_quarter_of_the_peak(name, is_grouped, monkeypatch):
    model_type, changes = SHAPES[name]
    folder = tiny.shared(model_type, hidden_size=128, num_hidden_layers=2, **HEADS, **changes)
    runner, tokens = tiny.runner(folder, batch_tokens=2048), tiny.tokens([256] * 8)
    runner.layers(range(runner.depth))
    if is_grouped:
        monkeypatch.setattr(observer, "fastest_measure", lambda *_: watch.grouped_measure)
    gc.collect()
    with PeakMemory() as memory:
        observed(runner, tokens)
    shape = Shape.of(runner.weights.architecture.model, runner.weights.layout.routing.top_k)
    assert tokens.count * bytes_per_token(shape, 4, 256, is_grouped) / memory.peak == pytest.approx(1, abs=0.25)


def test_the_batch_saturates_the_device_unless_memory_is_short(caplog):
    qwen = Shape(2048, 32, 4, 128, 0, 128, 8, 768, 151936, True)
    gpu, each = Compute(torch.device("cuda"), torch.bfloat16, 0, 80 * 10**9), bytes_per_token(qwen, 2, 2048, True)

    def chosen(compute, weights_bytes=0, **options):
        return with_batch(compute, qwen, weights_bytes, 2048, **options).batch_tokens

    with caplog.at_level(logging.INFO, "winnow"):
        assert chosen(gpu) == chosen(replace(gpu, memory_bytes=10**13)) == 32768
    assert "batch_tokens=auto chose 32768" in caplog.text
    assert 0.25e9 < chosen(gpu, 79e9) * each <= 0.5e9
    assert chosen(gpu, 61e9, with_logits=True) < chosen(gpu, 61e9)
    assert (chosen(gpu, 81e9), chosen(replace(gpu, batch_tokens=7))) == (1, 7)
