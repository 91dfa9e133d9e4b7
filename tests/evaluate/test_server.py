import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from winnow.errors import WinnowError
from winnow.evaluate.code.answers import generate_answers, request_answers
from winnow.evaluate.code.benchmarks import parse_tasks, smoke_release
from winnow.evaluate.code.prompts import PromptSet
from winnow.evaluate.harness.models import ServedModel
from winnow.evaluate.harness.scores import run_task
from winnow.evaluate.harness.tasks import Catalog
from winnow.evaluate.inference.load import open_model
from winnow.evaluate.servers.client import serving
from winnow.model.synth.write import byte_tokenizer

import tiny
from generating import generation_options, server_options
from server_stand_in import command

TASKS = parse_tasks(smoke_release(), "smoke")[:4]
TRANSFORMERS = f"{Path(sys.executable).with_name('transformers')} serve {{checkpoint}} --host 127.0.0.1 --port {{port}}"


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ask(server, tokenizer, options):
    prompt_set = PromptSet(tokenizer, "smoke", TASKS, options)
    return by_task(request_answers(server, prompt_set, prompt_set.questions))


def by_task(answers):
    return sorted(answers, key=lambda answer: (answer["task_id"], answer["sample"]))


def served(server_command, template=tiny.TEMPLATE, **config):
    config["server_command"] = server_command
    with serving(server_options(**config), Path("a model; {port}"), 2, Path("server.log")) as server:
        return ask(server, tiny.tokenizer(template), generation_options(**config))


def requests():
    return [json.loads(line) for line in Path("requests.jsonl").read_text().splitlines()]


def assert_stopped():
    pids, deadline = set(map(int, Path("pids").read_text().split())), time.monotonic() + 15
    while any(
        process.pid in pids and process.info["status"] != "zombie" for process in psutil.process_iter(["status"])
    ):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_chat_models_get_concurrent_chat_completions_without_prefill_or_stops():
    answers = served(command("together"), thinking=True, temperature=0.5, top_p=0.9, samples=2)
    for task, answer in zip(TASKS, answers[::2], strict=True):
        assert task["canonical_solution"] in answer["code"]
    for request in requests():
        assert (request["path"], request["model"], "stop" in request) == ("/v1/chat/completions", "served", False)
        assert [message["role"] for message in request["messages"]] == ["user"]
        assert request["chat_template_kwargs"]["enable_thinking"] and request["top_p"] == 0.9
    assert len({request["seed"] for request in requests()}) == 8
    assert_stopped()


def test_base_models_get_completions_and_passing_faults_are_retried():
    answers = served(command("flaky"), template=None)
    assert [answer["code"] for answer in answers] == [task["prompt"] + task["canonical_solution"] for task in TASKS]
    assert [request["path"] for request in requests()] == ["/v1/completions"] * 12


@pytest.mark.parametrize(
    ("mode", "timeout", "cause"),
    [
        ("dies", 60, r"(?s)ended with status 3.*CUDA out of memory"),
        ("refuses", 60, "400.*the context is too short"),
        ("aborts", 60, "holds no answer"),
        ("loading", 4, "not ready within server_timeout=4"),
        ("hangs", 4, "no reply came within server_timeout=4"),
    ],
)
def test_a_servers_fault_scores_nothing_and_stops_it(mode, timeout, cause):
    with pytest.raises(WinnowError, match=cause):
        served(command(mode), server_timeout=timeout)
    assert_stopped()


def test_an_answer_that_the_server_withholds_is_not_scored_as_empty():
    with pytest.raises(WinnowError, match="gives none of it"):
        served(command("never-parsed"))


def test_an_answer_that_the_server_cannot_parse_is_asked_for_again_by_the_prompts_ids():
    questions = PromptSet(tiny.tokenizer(), "smoke", TASKS, generation_options(prefill=False)).questions
    assert [json.loads(answer["code"]) for answer in served(command("unparsed"))] == [item.ids for item in questions]


def test_the_command_is_filled_in_without_a_shell():
    with pytest.raises(WinnowError, match="ended with status 0"):
        served("""NAME=x sh -c 'printf "%s|" $NAME "$@" > words' sh {checkpoint} {port} {gpus} '{"a": 1}'""")
    assert re.fullmatch(r"""x\|.*/a model; \{port\}\|\d+\|2\|\{"a": 1\}\|""", Path("words").read_text())
    with pytest.raises(WinnowError, match=r"(?s)status 127.*env: .no-such-server"):
        served("no-such-server {checkpoint} {port}")


def test_the_server_ends_with_a_job_that_is_killed():
    job = f"""
import os, pathlib
from winnow.evaluate.servers.client import ServerOptions, serving
options = ServerOptions({command("plain")!r}, requests=1, timeout=60, trust_remote_code=False)
with serving(options, pathlib.Path(), 1, pathlib.Path("log")):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", job]).returncode == -9
    assert_stopped()


@pytest.mark.slow
def test_transformers_serve_gives_the_answers_that_we_do(checkpoint, tmp_path):
    folder, tokenizer = tiny.copy(checkpoint("mixtral"), tmp_path / "model"), byte_tokenizer()
    tokenizer.save_pretrained(folder)
    model, compute = open_model(folder, False).load(tiny.compute()), tiny.compute()
    options = generation_options(server_command=f"OMP_NUM_THREADS=1 {TRANSFORMERS}", max_new_tokens=12)
    with serving(server_options(server_command=options.server_command), folder, 1, tmp_path / "server.log") as server:
        for prompting in (tokenizer, byte_tokenizer(None)):
            prompt_set = PromptSet(prompting, "smoke", TASKS, options)
            ours, theirs = (
                by_task(generate_answers(model, compute, prompt_set, prompt_set.questions)),
                ask(server, prompting, options),
            )
            for field in ("code", "cut_off", "new_tokens"):
                assert [answer[field] for answer in theirs] == [answer[field] for answer in ours]

        sampled = ask(server, tokenizer, replace(options, temperature=2.0, samples=2))
        assert len({answer["code"] for answer in sampled}) == 8

        catalog = Catalog(["sifting", "sayings"], tiny.write_harness_tasks(tmp_path / "tasks"))
        harnessed = ServedModel(server, folder, None)
        assert run_task(harnessed, catalog, "sayings", 3)["scores"]["sayings"]["outcomes"] == [0, 0, 0]
        with pytest.raises(WinnowError, match="no log-probabilities"):
            run_task(harnessed, catalog, "sifting", None)
