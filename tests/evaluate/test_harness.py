import json
import random
from dataclasses import replace

import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from winnow.errors import WinnowError
from winnow.evaluate.harness import shared_starts
from winnow.evaluate.harness.files import harness_digests
from winnow.evaluate.harness.models import LoadedModel, ServedModel
from winnow.evaluate.harness.options import TaskOptions
from winnow.evaluate.harness.scores import run_task
from winnow.evaluate.harness.tasks import Catalog
from winnow.evaluate.inference.load import open_model
from winnow.evaluate.servers.client import serving
from winnow.store.pins import Pins

import tiny
from generating import server_options
from server_stand_in import command


def loaded(folder):
    return LoadedModel(open_model(folder, False).load(tiny.compute()), tiny.tokenizer(), batch_tokens=128)


@pytest.fixture(scope="module")
def task_folder(tmp_path_factory):
    folder = tiny.write_harness_tasks(tmp_path_factory.mktemp("harness") / "tasks")
    rows = [{"goal": f"goal {n}", "sol1": "sift it", "sol2": "toss it", "label": n % 2} for n in range(6)]
    (folder / "piqa_validation.jsonl").write_text("\n".join(map(json.dumps, rows)))
    choices = {"text": ["grain", "wind"], "label": ["A", "B"]}
    (folder / "arc_easy_validation.jsonl").write_text(
        json.dumps({"question": "?", "choices": choices, "answerKey": "A"})
    )
    (folder / "both.yaml").write_text("group: both\ntask: [sifting, piqa]\naggregate_metric_list: [{metric: acc}]")
    (folder / "unsafe.yaml").write_text("include: sayings.yaml\ntask: unsafe\nunsafe_code: true")
    return folder


@pytest.fixture(scope="module")
def catalog(task_folder):
    """Return one catalog for all tests, since indexing lm-eval's stock tasks takes seconds."""
    return Catalog(["piqa", "arc_easy", "sifting", "both"], task_folder)


@pytest.fixture
def piqa_rows(task_folder):
    """Yield the file of piqa's rows, and restore it afterwards."""
    path = task_folder / "piqa_validation.jsonl"
    content = path.read_bytes()
    yield path
    path.write_bytes(content)


def test_shared_starts_give_the_likelihoods_of_each_sequence_alone(checkpoint, monkeypatch):
    monkeypatch.setattr(shared_starts, "_ROW_TOKENS", 12)
    generator, stock, model = random.Random(0), tiny.load(checkpoint("glm")), loaded(checkpoint("glm")).model
    requests = [[generator.choices([5, 6], k=generator.randint(1, most)) for most in (14, 4)] for _ in range(40)]
    requests += [requests[0], [[5, 6], [int(stock(torch.tensor([[5, 6]])).logits[0, -1].argmax())]]]
    assert shared_starts.can_share(model, requests, 100)
    found = shared_starts.log_likelihoods(model, requests, 40, lambda _: None)
    for (context, continuation), (log_p, is_greedy) in zip(requests, found, strict=True):
        rows = stock(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        assert log_p == pytest.approx(float(rows[range(len(rows)), continuation].sum()), abs=1e-4)
        assert is_greedy == (rows.argmax(-1).tolist() == continuation)
    assert found[-1][1]


def test_a_short_window_is_left_to_lm_eval(tmp_path):
    folder = tiny.save("mixtral", tmp_path, sliding_window=4)
    requests = [Instance("loglikelihood", {}, ("a long context", choice), 0) for choice in (" grain", " chaff")]
    theirs = HFLM(tiny.load(folder), tokenizer=tiny.tokenizer()).loglikelihood(requests)
    assert [pair[0] for pair in loaded(folder).loglikelihood(requests)] == pytest.approx([pair[0] for pair in theirs])


def test_scores_equal_stock_lm_evals_in_process_and_through_a_server(checkpoint, catalog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = checkpoint("glm")
    stock = HFLM(tiny.load(folder), tokenizer=tiny.tokenizer())
    theirs = lm_eval.evaluate(stock, catalog.load("sifting"), bootstrap_iters=0)
    outcomes = [sample["acc_norm"] for sample in theirs["samples"]["sifting"]]
    assert 0 < sum(outcomes) < len(outcomes)
    with serving(server_options(server_command=command("weights")), folder, 1, tmp_path / "log") as server:
        for model in (loaded(folder), ServedModel(server, folder, None)):
            score = run_task(model, catalog, "sifting", None)["scores"]["sifting"]
            assert (score["metric"], score["outcomes"]) == ("acc_norm", outcomes)
            assert score["metrics"]["acc,none"] == theirs["results"]["sifting"]["acc,none"]
    assert json.loads((tmp_path / "requests.jsonl").read_text().splitlines()[-1])["prompt"][0] == 0  # BOS


def test_stock_tasks_read_local_rows_and_a_group_pools_its_tasks(checkpoint, catalog):
    model = loaded(checkpoint("granite"))
    piqa, arc, both = (run_task(model, catalog, name, 4)["scores"][name] for name in ("piqa", "arc_easy", "both"))
    assert (piqa["tasks"], piqa["tasks_in_benchmark"], piqa["split"], arc["split"]) == (4, 6, None, "validation")
    assert (both["metric"], len(both["outcomes"]), sum(both["outcomes"])) == ("acc", 8, 8 * both["value"])


def test_chat_template_shots_and_generation_settings_are_those_of_stock_lm_eval(
    checkpoint, catalog, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    folder, options = checkpoint("glm"), TaskOptions(chat_template=True, shots=2, metric="acc")
    stock = HFLM(tiny.load(folder), tokenizer=tiny.tokenizer(tiny.TEMPLATE.replace("strftime_now('%Y')", "2025")))
    theirs = lm_eval.simple_evaluate(
        stock, tasks=["sifting"], task_manager=catalog.manager, apply_chat_template=True, num_fewshot=2
    )
    with serving(server_options(server_command=command("weights")), folder, 1, tmp_path / "log") as server:
        for model in (loaded(folder), served := ServedModel(server, folder, None)):
            score = run_task(model, catalog, "sifting", None, options)["scores"]["sifting"]
            assert score["outcomes"] == [sample["acc"] for sample in theirs["samples"]["sifting"]]
            assert (score["shots"], score["chance"]) == (2, pytest.approx(1 / 3))
        run_task(
            served,
            catalog,
            "sayings",
            1,
            replace(options, metric=None, generation={"max_gen_toks": 7, "temperature": 0.5}),
        )
    *_, choice, saying = map(json.loads, (tmp_path / "requests.jsonl").read_text().splitlines())
    assert choice["prompt"].count(0) == 1  # BOS
    assert saying["prompt"].startswith("2025[user]Row") and saying["prompt"].count("[assistant]") == 2
    assert (saying["max_tokens"], saying["temperature"]) == (7, 0.5)


def test_reasoning_is_no_part_of_a_chat_answer(checkpoint, monkeypatch):
    model, requests = (
        loaded(checkpoint("glm")),
        [Instance("generate_until", {}, (prompt, {}), 0) for prompt in ("Q", "Q<think>\n")],
    )
    monkeypatch.setattr(HFLM, "generate_until", lambda *_: ["<think>3</think>\n4", "3, or"])
    with model.chatting(thinking=True):
        assert model.generate_until(requests) == ["4", ""]


def test_an_unknown_metric_is_refused_with_the_known_ones(catalog):
    with pytest.raises(WinnowError, match=r"sifting has no metric or filter 'f2'. Name one of: acc, acc_norm"):
        TaskOptions(metric="f2").check("sifting", list(catalog.load("sifting")["tasks"].values()))


def test_a_task_that_is_unsafe_or_out_of_reach_is_refused(catalog):
    with pytest.raises(WinnowError, match="outside the sandbox"):
        catalog.load("unsafe")
    with pytest.raises(WinnowError, match=r"put its rows in lm_eval_folder as boolq_test\.jsonl"):
        catalog.load("boolq")


def test_local_rows_that_would_be_scored_wrongly_are_refused(catalog, piqa_rows):
    row = {"goal": "To sift", "sol1": "shake", "sol2": "wait", "label": 0}
    for text, message in {
        json.dumps(row | {"label": "0"}): "answer in row 1 of .*piqa_validation.jsonl is '0', which names none",
        json.dumps(row | {"label": -1}): "answer in row 1 of .* is -1",
        json.dumps(row | {"goal": None}): "row 1 of .* has no goal",
        "{goal\n": "JSON parse error.*piqa_validation.jsonl must hold",
    }.items():
        piqa_rows.write_text(text)
        with pytest.raises(WinnowError, match=message):
            catalog.load("piqa")


def test_changed_rows_or_definitions_are_scored_again(tmp_path):
    folder = tiny.write_harness_tasks(tmp_path / "tasks")

    def digest():
        return harness_digests(["sifting"], str(folder), tmp_path / "results", Pins(tmp_path))["sifting"]

    seen = [digest(), digest()]
    for path in (tmp_path / "sifting.jsonl", folder / "sifting.yaml"):
        path.write_text(path.read_text() + "\n")
        seen.append(digest())
    assert seen[0] == seen[1] and len(set(seen)) == 3
    (folder / "local.yaml").write_text(f"task: local\ndataset_path: {tmp_path / 'rows'}")
    (tmp_path / "rows").mkdir()
    before = digest()
    (tmp_path / "rows/test.jsonl").write_text("{}")
    assert digest() != before
    (folder / "broken.yaml").write_text("task: [")
    with pytest.raises(WinnowError, match=r"broken\.yaml is not YAML"):
        digest()
