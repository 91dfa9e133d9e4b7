"""The source `self-generated`: the original answers varied requests, and calibration is drawn from those rows."""

from itertools import islice

import pytest
import torch
from transformers import AutoTokenizer

from winnow.data.sources.self_generated import requests, requests_by_subject
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.evaluate.inference import general_text
from winnow.evaluate.inference.general_text import Amount, general_rows
from winnow.store.files import read_records
from winnow.store.saves import Saves

import tiny
from project import Project, planned_jobs

MIX = {"dataset": "a.jsonl:4,self-generated:3", "seq_len": 64}


@pytest.fixture(scope="module")
def folder():
    return tiny.shared("qwen3_moe")


def rows_of(folder, amount, saves=None, model=None, tokenizer=None, seed=0):
    model, tokenizer = model or tiny.load(folder), tokenizer or AutoTokenizer.from_pretrained(folder)
    options = {"seed": seed, "is_heldout": False, "context_length": 256}
    return general_rows(model, tokenizer, tiny.runner(folder).compute, amount, saves or Saves(), **options)


def test_a_few_requests_cover_every_subject_and_none_is_also_held_out():
    subjects = requests_by_subject()
    first = list(islice(requests(5, False), len(subjects)))
    assert all(request in subject for request, subject in zip(first, subjects, strict=True))
    calibration, heldout = (set(islice(requests(5, is_heldout), 2000)) for is_heldout in (False, True))
    assert calibration.isdisjoint(heldout) and len(calibration | heldout) == sum(map(len, subjects))


def test_at_a_low_temperature_the_answers_are_those_of_stock_generate(folder, monkeypatch):
    monkeypatch.setattr(general_text, "_TEMPERATURE", 1e-6)
    monkeypatch.setattr(general_text, "_SHORTEST_CAP", 12)
    model, tokenizer = tiny.load(folder), AutoTokenizer.from_pretrained(folder)
    rows = rows_of(folder, Amount(2, 16, True))
    assert len(rows) > 2
    for row in rows[:3]:
        *question, reply = row["messages"]
        ids = torch.tensor([tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)])
        answer = model.generate(ids, max_new_tokens=12, do_sample=False, eos_token_id=tokenizer.eos_token_id)
        assert reply["content"] == tokenizer.decode(answer[0, ids.shape[1] :], skip_special_tokens=True)


def test_an_interrupted_job_goes_on_to_the_same_rows(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(general_text, "_SHORTEST_CAP", 12)
    amount, model, passes = Amount(9, 16, False), tiny.load(folder), []
    whole = rows_of(folder, amount)
    assert len(whole) >= 9 and whole != rows_of(folder, amount, seed=1)

    def count_pass(*_):
        passes.append(1)
        if len(passes) == 9:
            raise KeyboardInterrupt

    model.model.norm.register_forward_hook(count_pass)
    with pytest.raises(KeyboardInterrupt):
        rows_of(folder, amount, Saves(tmp_path, 0), model)
    assert any(Saves(tmp_path).record()["tokens"].values())
    assert rows_of(folder, amount, Saves(tmp_path, 0), model) == whole


def test_a_base_model_continues_the_requests_and_a_silent_model_is_refused(folder, monkeypatch):
    monkeypatch.setattr(general_text, "_SHORTEST_CAP", 4)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = None
    assert rows_of(folder, Amount(1, 16, True), tokenizer=tokenizer)[0]["text"].startswith(next(requests(0, False)))
    monkeypatch.setattr(tokenizer, "decode", lambda *_, **__: " ")
    with pytest.raises(WinnowError, match=r"self-generated: the model gave \d+ empty answers"):
        rows_of(folder, Amount(1, 16, True), tokenizer=tokenizer)


HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
IN_HARMONY = "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>Paris."


@pytest.mark.parametrize(
    ("special", "prompt_end", "said", "expected"),
    [
        (HARMONY, "", IN_HARMONY, ("Why.", "Paris.")),
        (HARMONY, "", "<|channel|>final<|message|>Paris.", ("", "Paris.")),
        (["[THINK]", "[/THINK]"], "", "[THINK]Why.[/THINK]Paris.", ("Why.", "Paris.")),
        ([], "<think>", "Why, and cut o", ("Why, and cut o", "")),
        ([], "", "Write <think> and </think>.", ("", "Write <think> and </think>.")),
    ],
)
def test_reasoning_is_stored_apart_from_the_answer(folder, monkeypatch, special, prompt_end, said, expected):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template += prompt_end

    def complete(model, drafts, sampler, **_):
        for draft in drafts:
            draft.tokens += tokenizer.encode(said, add_special_tokens=False)
        return drafts

    monkeypatch.setattr(general_text, "complete", complete)
    reply = rows_of(folder, Amount(1, 16, True), tokenizer=tokenizer)[0]["messages"][1]
    assert (reply["reasoning_content"], reply["content"]) == expected


def test_a_run_calibrates_on_generated_rows_and_measures_on_others(folder, tmp_path):
    project = Project(tmp_path, folder)
    project.config |= MIX | {"method": "reconstruct+refit"}
    checks = project.pipeline().checks
    assert [(check.name, check.title) for check in checks] == [("sample_calibration", "a.jsonl")]
    assert project.make().count("generate_rows") == 2
    assert Tokens.load(next(project.results.glob("tokens/self-generated-*"))).count == 3 * 64
    files = map(read_records, project.results.glob("generated/*"))
    prompts = [{record["row"]["messages"][0]["content"] for record in records} for records in files]
    assert prompts[0].isdisjoint(prompts[1])
    assert "self-generated" in (project.results / "fidelity.csv").read_text()
    # Scoring through a server redoes no checkpoint, and another model's text is not taken for this one's.
    keys = [
        {job.key for job in project.pipeline(**changes).jobs("sample_calibration") if job.title == "self-generated"}
        for changes in ({}, {"server_command": "env {checkpoint} {port}"}, {"model": tiny.shared("granitemoe")})
    ]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.slow
def test_the_workflow_orders_the_jobs_and_warns_of_a_model_that_does_not_fit(folder, tmp_path):
    project = Project(tmp_path, folder)
    printed = project.run("--dry-run", **MIX, max_memory_gb=0.00001)
    assert planned_jobs(printed)["generate_rows"] == 2 and "self-generated needs the whole original" in printed
    project.run("sample", **MIX)
    assert "self-generated" in (project.results / "data.csv").read_text()
