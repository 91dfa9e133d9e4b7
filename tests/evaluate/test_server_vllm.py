"""Test that Winnow keeps to the limits of vLLM's server, which the stand-in enforces."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from lm_eval.api.instance import Instance

from winnow.errors import WinnowError
from winnow.evaluate.code.answers import generate_answers, request_answers
from winnow.evaluate.code.benchmarks import parse_tasks, smoke_release
from winnow.evaluate.code.extract import extract_solution
from winnow.evaluate.code.prompts import PromptSet
from winnow.evaluate.harness.models import LoadedModel, ServedModel
from winnow.evaluate.servers.client import cut_at_stops, serving, stops_to_send
from winnow.evaluate.servers.command import server_arguments, server_warnings, splitting_gpus
from winnow.model.architecture.split import Split

import server_stand_in
import tiny
from generating import generation_options, scripted, server_options
from paths import ROOT
from server_stand_in import command

TASK = parse_tasks(smoke_release(), "smoke")[0]
VLLM = yaml.safe_load((ROOT / "config/vllm.yaml").read_text())["server_command"]


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def vllm_on_path(tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{server_stand_in.__file__}" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


def start(server_command, gpus=1, **config):
    return serving(server_options(server_command=server_command, **config), Path(), gpus, Path("server.log"))


def test_the_stand_in_refuses_five_stop_strings_and_an_empty_one():
    with start(command("scripted")) as server:
        for stops, cause in ((list("abcde"), "more than 4"), ([""], "an empty stop")):
            with pytest.raises(WinnowError, match=f"400.*{cause}"):
                next(server.post_all("completions", [{"prompt": "a", "stop": stops}]))


@pytest.mark.parametrize("benchmark", ["humaneval", "mbpp"])
def test_every_stop_string_ends_a_served_answer_as_it_does_in_process(checkpoint, benchmark):
    prompt_set = PromptSet(tiny.tokenizer(None), benchmark, [TASK], generation_options(max_new_tokens=24))
    assert len(prompt_set.stops) > 4
    with start(command("scripted")) as server:
        for stop in (*prompt_set.stops, ""):
            script = f" x{stop}y" + "z" * 24
            Path("script").write_text(script)
            model = scripted(checkpoint, script)
            (ours,) = generate_answers(model, tiny.compute(), prompt_set, prompt_set.questions)
            (theirs,) = request_answers(server, prompt_set, prompt_set.questions)
            assert theirs | {"dtype": "float32"} == ours
            assert (theirs["code"].endswith(" x"), theirs["cut_off"]) == (bool(stop), not stop)


def test_lm_evals_stop_strings_end_a_served_answer_as_they_do_in_process(checkpoint):
    stops, folder = ["Q:", "\n\n", "##", "<end>", "Question:", "\nclass"], checkpoint("granite")
    with start(command("scripted")) as server:
        served = ServedModel(server, folder, None)
        for stop in stops:
            script = f"42{stop}" + "z" * 16
            Path("script").write_text(script)
            for model in (served, LoadedModel(scripted(checkpoint, script), tiny.tokenizer(), batch_tokens=128)):
                request = Instance("generate_until", {}, ("6 * 7 =", {"until": list(stops), "max_gen_toks": 16}), 0)
                assert model.generate_until([request], disable_tqdm=True) == ["42"]


@given(st.text("abc", min_size=1), st.lists(st.text("abcd", max_size=3), max_size=8))
@example("baa", ["aa", "ba"])
@example("xab", ["ab", "b", "c", "d", "e", ""])
def test_the_stop_strings_that_are_sent_change_no_answer(text, stops):
    sent = stops_to_send(stops)
    reply = server_stand_in.completion(text, {"stop": sent, "max_tokens": len(text)})
    assert server_stand_in.refusal({"stop": sent}) is None
    assert cut_at_stops(reply["choices"][0]["text"], stops) == cut_at_stops(text, stops)
    assert bool(sent) == any(stops)  # or the server would always generate up to the cap


def test_reasoning_that_is_marked_by_special_tokens_is_not_graded():
    ordinary, gemma = tiny.tokenizer(), tiny.tokenizer()
    ordinary.add_tokens(["<think>", "</think>"])
    gemma.add_tokens(list(server_stand_in.GEMMA_MARKS), special_tokens=True)
    solutions = []
    with start(command("gemma")) as server:
        for tokenizer in (ordinary, gemma):
            prompt_set = PromptSet(tokenizer, "smoke", [TASK], generation_options(thinking=True))
            (answer,) = request_answers(server, prompt_set, prompt_set.questions)
            solutions.append(extract_solution(answer["code"], TASK["entry_point"], is_chat=True))
    assert solutions[0] and not solutions[1]  # without its marks, the draft would have counted
    requests = map(json.loads, Path("requests.jsonl").read_text().splitlines())
    assert [request.get("skip_special_tokens") for request in requests] == [None, False]


@pytest.mark.usefixtures("vllm_on_path")
def test_the_vllm_recipe_starts_with_remote_code_and_a_usable_number_of_gpus():
    Path("config.json").write_text(json.dumps({"num_attention_heads": 32, "num_key_value_heads": 4, "auto_map": {}}))
    for gpus, is_trusted, cause in ((6, True, "can't be split over 6"), (4, False, "needs --trust-remote-code")):
        with pytest.raises(WinnowError, match=cause), start(VLLM, gpus, trust_remote_code=is_trusted):
            pass
    with start(VLLM, splitting_gpus(6, Split((32,), 4, (2048, 768), ()), VLLM), trust_remote_code=True) as server:
        prompt_set = PromptSet(tiny.tokenizer(None), "smoke", [TASK], generation_options())
        (answer,) = request_answers(server, prompt_set, prompt_set.questions)
    assert answer["code"] == TASK["prompt"] + TASK["canonical_solution"]


@pytest.mark.parametrize(
    ("words", "is_added", "warns"),
    [
        ("A=b /opt/env/bin/vllm serve", True, False),
        ("python -m vllm.entrypoints.openai.api_server --model", True, False),
        ("python3 -m sglang.launch_server --model-path", True, False),
        ("transformers serve", True, False),
        ("vllm serve --no-trust-remote-code", False, False),
        ("./start.sh --trust_remote_code", False, False),
        ("/opt/vllm/start.sh", False, True),
    ],
)
def test_trust_is_passed_to_the_servers_whose_flag_is_known(words, is_added, warns, caplog):
    untrusted, trusted = (server_arguments(f"{words} {{checkpoint}}", Path("m"), 1, 1, on) for on in (False, True))
    assert untrusted == [*words.split(), "m"]
    assert trusted == untrusted + ["--trust-remote-code"] * is_added
    assert ("is not passed on" in caplog.text) == warns


@pytest.mark.parametrize(
    ("available", "heads", "kv_heads", "usable"),
    [(0, 32, 4, 1), (3, 32, 4, 2), (6, 32, 4, 4), (8, 32, 4, 8), (6, 96, 8, 4), (6, 48, 6, 6), (8, 28, 4, 4)],
)
def test_the_gpus_divide_the_query_heads_and_suit_the_key_value_heads(available, heads, kv_heads, usable):
    assert splitting_gpus(available, Split((heads,), kv_heads, (2048, 768), ()), VLLM) == usable


def test_gpt_oss_warns_of_its_download_until_the_vocabulary_is_on_disk(tmp_path):
    (warning,) = server_warnings(VLLM, "gpt_oss", {})
    assert "offline" in warning and "o200k_base.tiktoken" in warning and "TIKTOKEN_ENCODINGS_BASE" in warning
    assert server_warnings(VLLM, "qwen3_moe", {}) == server_warnings("transformers serve x", "gpt_oss", {}) == []

    folder, cache = {"TIKTOKEN_ENCODINGS_BASE": str(tmp_path)}, {"TIKTOKEN_RS_CACHE_DIR": str(tmp_path)}
    assert f"{tmp_path} has no o200k_base.tiktoken" in server_warnings(VLLM, "gpt_oss", folder)[0]
    assert server_warnings(VLLM, "gpt_oss", cache) == [warning]
    (tmp_path / "o200k_base.tiktoken").touch()
    (tmp_path / "fb374d419588a4632f3f557e76b4b70aebbca790").touch()
    assert server_warnings(VLLM, "gpt_oss", folder) == server_warnings(VLLM, "gpt_oss", cache) == []
    assert server_warnings(f"TIKTOKEN_ENCODINGS_BASE={tmp_path} {VLLM}", "gpt_oss", {}) == []


def test_what_the_workflow_imports_needs_neither_torch_nor_the_config():
    modules = "winnow.evaluate.code.benchmarks, winnow.evaluate.servers.command"
    code = f"import sys, winnow.evaluate.servers.client, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "transformers", "winnow.run.config.settings"}.isdisjoint(loaded)
