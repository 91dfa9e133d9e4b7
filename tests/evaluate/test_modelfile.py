"""With Winnow's Modelfile, the real Ollama gives a model the prompt that its chat template gives."""

import json
import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from datetime import date

import pytest
from tenacity import retry, stop_after_delay, wait_fixed

from winnow.engine.processes import child_process
from winnow.evaluate.servers.gguf_check import GgufCheck
from winnow.evaluate.servers.modelfile import modelfile, prompt_format
from winnow.quantise.llama_cpp.convert import quantise

import gguf_models
import tiny

needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not installed")

TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<system>Today is {{ strftime_now('%Y-%m-%d') }}. {% endif %}"
    + TURNS
    + '{% if add_generation_prompt %}<assistant>\n"think" {% endif %}'
)


@pytest.mark.parametrize(
    "template",
    [
        None,
        TURNS.replace("{{ m.role }}", "{{ loop.index }}"),
        TURNS + "{{ '{{' }}",
        "{% if messages[0].role == 'system' %}{{ raise_exception('none') }}{% endif %}" + TURNS,
        TURNS.replace("messages", "messages if m.role != 'system'"),
    ],
)
def test_a_template_that_cannot_be_carried_over_gives_no_modelfile(template):
    assert modelfile(tiny.tokenizer(template), "a.gguf", [], "") is None


def test_the_prompt_format_has_placeholders():
    expected = '<s><system>\n{system_prompt}</s>\n<user>\n{prompt}</s>\n<assistant>\n"think" '
    assert prompt_format(tiny.tokenizer(TEMPLATE)) == expected


@contextmanager
def served_by_ollama(template, tmp_path):
    """Yield a function that posts to an Ollama which has a tiny model with that template, and the model's checker."""
    folder, converted = gguf_models.shared("granite"), gguf_models.converted("granite")
    checker = GgufCheck(folder, chat_template=template)
    quantise(converted, None, "Q8_0", path := tmp_path / "tiny.gguf", 1, GgufCheck(folder).repairs(converted, "tiny"))
    assert checker.write_modelfile(path)["has_modelfile"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"OLLAMA_HOST": host, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}

    def post(route, body):
        request = urllib.request.Request(f"http://{host}/api/{route}", json.dumps(body | {"model": "tiny"}).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            return json.load(reply)

    with child_process(["ollama", "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        create = retry(stop=stop_after_delay(60), wait=wait_fixed(0.5), reraise=True)(subprocess.run)
        create(["ollama", "create", "tiny", "-f", tmp_path / "Modelfile"], env=environment, check=True)
        yield post, checker


@pytest.mark.slow
@gguf_models.needs_llama_cpp
@needs_ollama
def test_ollama_renders_and_counts_the_templates_prompt(tmp_path):
    with served_by_ollama(TEMPLATE, tmp_path) as (post, checker):
        assert "thinking" not in post("show", {})["capabilities"]
        assert "</s>" in post("show", {})["parameters"]
        turns = [("system", "Be {{brief}}."), ("user", "Which?"), ("assistant", "Barley."), ("user", "Why?")]
        for chosen in (turns, turns[:2], turns[1:], turns[3:]):
            messages = [{"role": role, "content": content} for role, content in chosen]
            text = checker._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            body = {"messages": messages, "stream": False, "options": {"num_predict": 1, "num_thread": 1}}
            rendered = post("chat", body | {"_debug_render_only": True})["_debug_info"]["rendered_template"]
            assert text.endswith(rendered) and (str(date.today()) in rendered) == (chosen[0][0] == "user")
            assert post("chat", body)["prompt_eval_count"] == len(checker._encode(text))


@pytest.mark.slow
@gguf_models.needs_llama_cpp
@needs_ollama
def test_ollama_drops_earlier_reasoning_where_the_template_does(tmp_path):
    template = TURNS.replace("m.content", "m.content.split('</think>')[-1]") + "<assistant>\n<think>"
    with served_by_ollama(template, tmp_path) as (post, checker):
        body = {"stream": False, "options": {"num_predict": 8, "num_thread": 1, "temperature": 0}}
        answer = post("chat", body | {"messages": (question := [{"role": "user", "content": "Which?"}])})["message"]
        assert answer["thinking"] and not answer["content"]
        sent, written = (
            [*question, answer | {"content": content}, *question]
            for content in ("Barley.", f"<think>{answer['thinking']}</think>Barley.")
        )
        rendered = post("chat", body | {"messages": sent, "_debug_render_only": True})["_debug_info"]
        assert rendered["rendered_template"] == checker._tokenizer.apply_chat_template(written, tokenize=False)
