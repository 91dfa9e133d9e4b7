import pytest
import torch
from transformers import AutoTokenizer

from winnow.errors import WinnowError
from winnow.evaluate.code.answers import request_answers
from winnow.evaluate.code.benchmarks import parse_tasks, smoke_release
from winnow.evaluate.code.prompts import PromptSet
from winnow.evaluate.harness.models import ServedModel
from winnow.evaluate.servers.client import serving
from winnow.evaluate.servers.command import llama_server_command
from winnow.evaluate.servers.gguf_model import running_gguf
from winnow.quantise.llama_cpp import head
from winnow.quantise.llama_cpp.convert import convert, quantise

import gguf_models
import tiny
from generating import generation_options, server_options
from gguf_models import CONVERTER, FAMILIES, needs_llama_cpp
from project import Project

pytestmark = needs_llama_cpp

TOKENS = tiny.tokens([40, 1, 23], width=48)


def mean_kl(p, q):
    return float((p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1).mean())


def stock_logits(family):
    model = tiny.load(gguf_models.shared(family))
    return model(TOKENS.input_ids).logits[TOKENS.attention_mask.bool()]


def serving_for_scores(path, log):
    return serving(server_options(server_command=f"{llama_server_command(1024, 2)} --threads 1"), path, 0, log)


@pytest.mark.parametrize("family", [name if name == "granite" else tiny.slow(name) for name in FAMILIES])
def test_an_unquantised_file_predicts_as_transformers_does(family, tmp_path):
    with running_gguf(gguf_models.converted(family), 48, tmp_path / "log", 1) as model:
        states = model.states(TOKENS)
    expected = stock_logits(family)
    assert states.shape == (64, 256)
    assert mean_kl(expected, model.logits(states)) < 1e-3 * mean_kl(expected, expected.roll(1, 0))


@pytest.mark.parametrize("family", ["granite", tiny.slow("mixtral")])
def test_a_quantised_file_gives_the_probabilities_that_the_server_samples_from(family, tmp_path):
    quantise(gguf_models.converted(family), None, "Q2_K", path := tmp_path / "model.gguf", 1)
    with running_gguf(path, 48, tmp_path / "log", 1) as model:
        logits = model.logits(model.states(TOKENS))
    ends, real = [1, 17, 39], torch.zeros(3, 261)
    with serving_for_scores(path, tmp_path / "log") as server:
        for row, end in zip(real, ends, strict=True):
            body = {"prompt": TOKENS.input_ids[0, : end + 1].tolist(), "n_predict": 1, "n_probs": 261}
            reply = server.post("completion", body | {"cache_prompt": False, "grammar": 'root ::= "a"'})
            for entry in reply["completion_probabilities"][0]["top_logprobs"]:
                row[entry["id"]] = entry["logprob"]
    assert mean_kl(real, logits[ends]) < 0.02 * mean_kl(stock_logits(family)[ends], real)


@pytest.mark.slow
def test_a_refitted_checkpoint_converts(tmp_path):
    project = Project(tmp_path, gguf_models.shared("granite"))
    project.make("write_checkpoint", method="reap+refit")
    (folder,) = (project.results / "checkpoints").iterdir()
    convert(folder, tmp_path / "model.gguf", "smaller", CONVERTER)
    with running_gguf(tmp_path / "model.gguf", 48, tmp_path / "log", 1) as model:
        logits = model.logits(model.states(TOKENS))
    expected = tiny.load(folder)(TOKENS.input_ids).logits[TOKENS.attention_mask.bool()]
    assert mean_kl(expected, logits) < 0.01 * mean_kl(expected, stock_logits("granite"))
    assert folder.name[-12:].encode() not in (tmp_path / "model.gguf").read_bytes()


def test_a_head_that_differs_from_the_servers_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_DIVIDE_BY_SCALE", ())
    with pytest.raises(WinnowError, match="fidelity can't be measured"):
        running_gguf(gguf_models.converted("granite"), 48, tmp_path / "log", 1).__enter__()


def test_a_sequence_that_is_too_long_is_an_error(tmp_path):
    with (
        running_gguf(gguf_models.converted("granite"), 16, tmp_path / "log", 1) as model,
        pytest.raises(WinnowError, match=r"llama-server .* failed: a request failed"),
    ):
        model.states(tiny.tokens([300]))


@pytest.mark.parametrize("family", ["granite", tiny.slow("qwen3")])
def test_llama_server_answers_as_transformers_does_but_scores_no_prompt(family, tmp_path):
    folder = gguf_models.shared(family)
    tokenizer, options = AutoTokenizer.from_pretrained(folder), generation_options(prefill=False, max_new_tokens=6)
    prompts = PromptSet(tokenizer, "smoke", parse_tasks(smoke_release(), "smoke")[:3], options)
    with serving_for_scores(gguf_models.converted(family), tmp_path / "log") as server:
        answers = {answer["task_id"]: answer for answer in request_answers(server, prompts, prompts.questions)}
        with pytest.raises(WinnowError, match="log-probabilities"):
            ServedModel(server, folder, 1024).loglikelihood([])
    model = tiny.load(folder)
    for question in prompts.questions:
        new = model.generate(torch.tensor([question.ids]), max_new_tokens=6, do_sample=False)[0, len(question.ids) :]
        answer = answers[question.task["task_id"]]
        assert (answer["code"], answer["new_tokens"]) == (tokenizer.decode(new, skip_special_tokens=True), len(new))


def test_an_answer_with_broken_characters_is_scored(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(gguf_models.shared("granite"))
    options = generation_options(prefill=False, max_new_tokens=40, temperature=2)  # which draws bytes at random
    prompts = PromptSet(tokenizer, "smoke", parse_tasks(smoke_release(), "smoke")[:2], options)
    with serving_for_scores(gguf_models.converted("granite"), tmp_path / "log") as server:
        answers = list(request_answers(server, prompts, prompts.questions))
    assert ["\ufffd" in answer["code"] for answer in answers] == [True, True]


def test_an_answer_that_breaks_its_templates_format_is_scored_as_it_was_written(tmp_path):
    """llama-server takes this template for gpt-oss's, and so wants channels in the answer."""
    template = (
        "{# <|channel|> #}{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    )
    (file := tmp_path / "own.jinja").write_text(
        template + "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    tokenizer = AutoTokenizer.from_pretrained(gguf_models.shared("granite"), chat_template=file.read_text())
    options = generation_options(prefill=False, max_new_tokens=12)
    prompts = PromptSet(tokenizer, "smoke", parse_tasks(smoke_release(), "smoke")[:1], options)
    command = f"{llama_server_command(1024, 1)} --threads 1 --chat-template-file {file}"
    with serving(
        server_options(server_command=command), gguf_models.converted("granite"), 0, tmp_path / "log"
    ) as server:
        (answer,) = request_answers(server, prompts, prompts.questions)
    ids = torch.tensor([prompts.questions[0].ids])
    new = tiny.load(gguf_models.shared("granite")).generate(ids, max_new_tokens=12, do_sample=False)[0, -12:]
    assert (answer["code"], answer["new_tokens"], answer["cut_off"]) == (tokenizer.decode(new), 12, True)
