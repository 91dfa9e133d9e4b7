"""Fidelity equals what the stock models give."""

import csv
import json
import re

import numpy as np
import pytest
import torch

from winnow.data.kinds import NO_CALL
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.evaluate.fidelity import divergence_by_token, final_states, head_logits, head_of
from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.apply import PlannedExperts
from winnow.prune.checkpoint.plan import LayerPlan, Plan
from winnow.prune.checkpoint.write import write_checkpoint
from winnow.report.fidelity import Divergence

import tiny
from project import Project


def stock_kl(original, other, tokens):
    """Return each position's KL, and both models' likeliest tokens."""
    p, q = (
        torch.distributions.Categorical(logits=model(**vars(tokens)).logits.double()) for model in (original, other)
    )
    return torch.distributions.kl_divergence(p, q).detach().float(), p.mode, q.mode


def test_divergence_equals_that_of_the_stock_models(any_checkpoint, tmp_path):
    weights, pruned, tokens = Weights(any_checkpoint), tmp_path / "pruned", tiny.tokens([200, 3, 90])
    layers = dict.fromkeys(weights.layout.moe_layers, LayerPlan(keep=[0, 1, 6, 7]))
    write_checkpoint(PlannedExperts(weights, Plan(experts=4, layers=layers)), pruned, {"settings": {}})
    runners = [tiny.runner(folder) for folder in (any_checkpoint, pruned)]
    states, smaller = (final_states(runner, {"s": tokens}, "test")["s"] for runner in runners)
    head = head_of(tiny.runner(any_checkpoint))
    found = divergence_by_token(head, states, head_logits(runners[1].logits, smaller), tokens)

    kl, first, second = stock_kl(tiny.load(any_checkpoint), tiny.load(pruned), tokens)
    is_real = tokens.attention_mask == 1
    assert kl[is_real].mean() > 1e-3
    torch.testing.assert_close(found["kl"], kl[is_real], rtol=1e-3, atol=1e-5)
    assert torch.equal(found["agrees"], (first == second)[is_real])
    for name, top in (("original_is_right", first), ("is_right", second)):
        assert torch.equal(found[name][:199], top[0, :-1] == tokens.input_ids[0, 1:])


@pytest.fixture(scope="module")
def measured(tmp_path_factory, checkpoint):
    project = Project(tmp_path_factory.mktemp("measured"), checkpoint("granite"))
    (project.folder / "prose.txt").write_text("".join(f"Line {number} of the chaff\n" for number in range(40)))
    project.dense = tiny.save_minicpm3(project.folder / "dense")
    tiny.copy(checkpoint("glm"), project.folder / "rival")
    foreign = tiny.copy(checkpoint("glm"), project.folder / "foreign") / "tokenizer.json"
    foreign.write_text(foreign.read_text().replace("<unused>", "<other>"))
    project.config |= {"seq_len": 96, "packing": False, "ratio": "0.25,0.5", "compare": "dense,rival,foreign"}
    project.config |= {"heldout": "a.jsonl:12", "off_calibration": "prose.txt:8"}
    project.make()
    return project


def table(project, name):
    with (project.results / name).open() as file:
        return list(csv.DictReader(file))


def predicts_an_answer(tokens):
    """Return a mask of the positions before the tokens that follow `[assistant]`, up to the end of the turn."""
    mask = torch.zeros_like(tokens.attention_mask, dtype=torch.bool)
    for row, (ids, length) in enumerate(zip(tokens.input_ids, tokens.attention_mask.sum(1), strict=True)):
        text = "".join(token[0] for token in tiny.tokenizer().convert_ids_to_tokens(ids[:length]))
        assert text.endswith("<")  # the row is whole
        mask[row, text.index("[assistant]") + len("[assistant]") - 1 : length - 1] = True
    return mask


def test_answer_kl_equals_an_independent_computation_for_smaller_and_compared_models(measured):
    _, quarter, half, dense, rival, foreign = measured.summary()
    models = [tiny.load(measured.results / row["checkpoint"]) for row in (quarter, half)]
    models += [measured.dense, tiny.load(measured.folder / "rival")]
    chat, prose = (Tokens.load(next(measured.results.glob(f"heldout/{name}-*"))) for name in ("a", "prose"))
    original, is_answer, by_source = (
        tiny.load(measured.config["model"]),
        predicts_an_answer(chat),
        table(measured, "fidelity.csv"),
    )
    for row, model, cells in zip((quarter, half, dense, rival), models, by_source[::2], strict=True):
        kl, is_real = stock_kl(original, model, chat)[0], chat.attention_mask == 1
        expected = {"answer_kl": kl[is_answer].mean(), "kl": kl[is_real].mean()}
        expected["answer_kl_p99"] = kl[is_answer].quantile(0.99)
        expected["off_calibration_kl"] = stock_kl(original, model, prose)[0][prose.attention_mask == 1].mean()
        assert {name: float(row[name]) for name in expected} == pytest.approx(
            {name: float(value) for name, value in expected.items()}, rel=1e-3
        )
        assert float(row["answer_kl_low"]) < float(row["answer_kl"]) < float(row["answer_kl_high"])
        assert float(cells["prompt_kl"]) == pytest.approx(float(kl[is_real & ~is_answer].mean()), rel=1e-3)
        assert (int(cells["answer_tokens"]), cells["answer_rows"], cells["reasoning_kl"]) == (is_answer.sum(), "12", "")
    assert [cells["use"] for cells in by_source[:2]] == ["held out", "off calibration"]
    assert (foreign["answer_kl"], foreign["notes"]) == ("", "no fidelity: its tokenizer is not the original's")


def test_every_pair_has_a_difference_that_is_tighter_than_the_two_intervals(measured):
    pairs, (_, quarter, half, *_) = table(measured, "comparisons.csv"), measured.summary()
    (pair,) = (pair for pair in pairs if (pair["model"], pair["other"]) == ("4 of 8 experts", "6 of 8 experts"))
    assert len(pairs) == 6
    assert float(pair["answer_kl_difference"]) == pytest.approx(float(half["answer_kl"]) - float(quarter["answer_kl"]))
    assert float(pair["answer_kl_difference_low"]) > float(half["answer_kl_low"]) - float(quarter["answer_kl_high"])


def test_the_report_says_what_was_not_measured_and_how_the_run_was_made(measured, tmp_path):
    assert "No other kind of text" not in (measured.results / "summary.md").read_text()
    made = {(row["item"], row["name"]): row["value"] for row in table(measured, "provenance.csv")}
    assert re.fullmatch("sha256 [0-9a-f]{64}", made["data", "prose.txt"]) and made["version", "torch"]
    assert made["hardware", "fidelity"].endswith("float32") and made["setting", "heldout"] == "a.jsonl:12"
    project = Project(tmp_path, measured.config["model"])
    project.make()
    assert re.search(
        "no score was measured.*Try benchmarks=.*No other kind of text",
        (project.results / "summary.md").read_text(),
        re.S,
    )
    assert {row["recommended"] for row in project.summary()} == {"False"}
    with pytest.raises(WinnowError, match=r"off_calibration=a.jsonl:2: `dataset` or `heldout` has these rows"):
        project.pipeline(off_calibration="a.jsonl:2")


@pytest.mark.parametrize(
    ("count", "packing", "expected"),
    [(8, True, 4), (256, True, 32), (1024, True, 128), (9000, True, 128), (1024, False, 512)],
)
def test_the_heldout_amount_grows_with_calibration(measured, count, packing, expected):
    pipeline = measured.pipeline(dataset=f"a.jsonl:{count}", packing=packing, heldout="null")
    assert [sample.sequences for sample in pipeline.jobs("sample_heldout")] == [expected, 8]


@pytest.mark.parametrize(("dataset", "expected"), [("a.jsonl:8", [20]), ("a.jsonl:8,b.jsonl:256", [10, 32])])
def test_a_budget_chooses_by_at_least_twenty_sequences(measured, dataset, expected):
    config = {"packing": True, "heldout": "null", "off_calibration": "none", "runtime": "transformers"}
    pipeline = measured.pipeline(dataset=dataset, fit_gb=measured.summary()[1]["size_gb"], **config)
    assert [sample.sequences for sample in pipeline.jobs("sample_heldout")] == expected


def test_general_text_is_measured_by_default(measured, tmp_path):
    project = Project(tmp_path, measured.config["model"])
    del project.config["off_calibration"]
    project.make(batch_size=2)
    (general,) = (row for row in table(project, "fidelity.csv") if row["use"] == "off calibration")
    assert (general["source"], general["answer_rows"]) == ("general-text", "24") and float(general["plain_kl"]) > 0
    headline = re.search("^No model is recommended.*", (project.results / "summary.md").read_text(), re.MULTILINE)[0]
    assert f"{float(general['answer_kl']):.2g}" in headline and "other kinds of text" in headline
    for value, sources in {"null": 2, "auto": 2, "none": 1, "false": 1, "[]": 1}.items():
        assert len(project.pipeline(off_calibration=value).jobs("sample_heldout")) == sources
    assert not project.pipeline(fidelity=False).jobs("sample_heldout")
    assert len(project.pipeline(heldout="general-text:8").jobs("sample_heldout")) == 1
    assert not project.pipeline(columns="text=missing").run.sources[0].columns_optional


def test_a_head_that_gives_nan_is_an_error(tmp_path, checkpoint):
    model = tiny.copy(checkpoint("glm"), tmp_path / "model")
    tiny.rewrite(model, lambda name, tensor: {name: tensor * torch.nan if name == "lm_head.weight" else tensor})
    with pytest.raises(WinnowError, match=r"lm_head.weight in .* holds NaN or infinity"):
        Project(tmp_path, model).make("fidelity")


def test_a_call_counts_if_the_original_reproduces_all_of_it():
    calls = np.array([0, 0, NO_CALL, 1, 1, 2, 2, 3])
    original_is_right, is_right = np.array([[1, 1, 0, 1, 1, 1, 0, 1], [1, 1, 0, 1, 0, 1, 1, 1]], dtype=bool)
    zeros, rows = np.zeros(8, dtype=int), np.array([0, 0, 0, 1, 1, 2, 2, 3])
    cells = Divergence(zeros + 0.5, is_right, is_right, original_is_right, zeros + 3, rows, calls, zeros).cells()
    assert [cells[f"tool_calls{name}"] for name in ("", "_compared", "_reproduced")] == [4, 3, 2 / 3]


def test_tool_calls_reach_the_tables(tmp_path, checkpoint):
    project = Project(tmp_path, checkpoint("granite"))
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
    rows = [{"messages": [{"role": "user", "content": f"Row {number}"}, call]} for number in range(9)]
    (tmp_path / "calls.jsonl").write_text("\n".join(map(json.dumps, rows)))
    project.make(heldout="calls.jsonl:5", packing=False, seq_len=96)
    (cells,) = table(project, "fidelity.csv")
    assert (cells["tool_calls"], cells["tool_calls_compared"], cells["tool_calls_reproduced"]) == ("5", "0", "")
    assert (cells["tool_call_kl"], cells["answer_text_tokens"]) == (cells["answer_kl"], "0")
