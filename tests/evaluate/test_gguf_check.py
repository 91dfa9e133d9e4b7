"""A GGUF file loads, tokenises and stops as its original does, or the model is refused at the start."""

import json
import os
import re
import subprocess

import pytest
from tokenizers import normalizers, processors
from transformers import AutoTokenizer

from winnow.errors import WinnowError
from winnow.evaluate.servers.gguf_check import GgufCheck
from winnow.quantise.llama_cpp import convert

import gguf_models
import tiny
from gguf_models import CONVERTER, llama_tokenize, needs_llama_cpp
from project import Project

pytestmark = needs_llama_cpp


@pytest.fixture
def folder(tmp_path):
    return tiny.copy(gguf_models.shared("granite"), tmp_path / "model")


def project_for(folder):
    project = Project(folder.parent, folder)
    project.config |= {"gguf_converter": CONVERTER, "format": "Q8_0", "ratio": 0}
    return project


def repaired(folder):
    """Return the unchanged Granite's file, with the repairs for the model in `folder`."""
    converted, path = gguf_models.converted("granite"), folder.with_suffix(".gguf")
    convert.quantise(converted, None, "Q8_0", path, 1, GgufCheck(folder).repairs(converted, "tiny"))
    return path


def set_end_tokens(folder, ids):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))


def end_tokens(path):
    """Return those that llama.cpp lists as it loads the file."""
    log = subprocess.run(["llama-tokenize", "-m", path, "-p", "a"], capture_output=True, check=True).stderr
    return {int(n) for n in re.findall(rb"EOG token += (\d+)", log)}


@pytest.mark.parametrize("ids", [[260], [1, 200, 201, 202, 203, 204, 9999]])
def test_a_file_stops_at_every_end_token(folder, ids):
    set_end_tokens(folder, ids)
    with pytest.raises(WinnowError, match=rf"would not stop at its end tokens \[{min(set(ids) - {1})}"):
        GgufCheck(folder).check(gguf_models.converted("granite"))
    assert end_tokens(repaired(folder)) == {1, *ids} - {9999}  # which the model can't write


def test_more_end_tokens_than_a_file_can_hold_are_refused(folder):
    set_end_tokens(folder, list(range(200, 206)))
    with pytest.raises(WinnowError, match=r"end tokens \[205\].*generation_config\.json"):
        repaired(folder)


@pytest.mark.parametrize(("around", "before"), [("$A", []), ("<s> $A", [0]), ("<s> $A </s>", [0])])
def test_a_prompt_gets_what_the_tokenizer_puts_before_it_and_no_end_token(folder, around, before):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    marks = [("<s>", 0), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single=around, special_tokens=marks)
    tokenizer.save_pretrained(folder)
    assert llama_tokenize(repaired(folder), "a  b") == before + tokenizer.encode("a  b", add_special_tokens=False)


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.NFKC()), "plain text"),
        (lambda tokenizer: setattr(tokenizer, "chat_template", f"Hi{gguf_models.TEMPLATE}"), "a conversation"),
    ],
)
def test_a_file_that_gives_other_tokens_is_refused(folder, change, place):
    change(tokenizer := AutoTokenizer.from_pretrained(folder))
    tokenizer.save_pretrained(folder)
    with pytest.raises(WinnowError, match=rf"not get the tokens that it was trained on: in {place}"):
        repaired(folder)


@pytest.mark.slow
def test_a_run_delivers_the_repaired_file_and_none_that_is_cut_short(folder, monkeypatch):
    set_end_tokens(folder, [1, 260])
    project, quantise = project_for(folder), convert.quantise

    def cut_short(converted, importance, file_type, path, *others):
        quantise(converted, importance, file_type, path, *others)
        os.truncate(path, path.stat().st_size - 100)

    with monkeypatch.context() as patch, pytest.raises(WinnowError, match=r"(?s)can't run.*within the file bounds"):
        patch.setattr("winnow.stages.gguf.quantise", cut_short)
        project.make("quantise_gguf")
    assert not list(project.results.glob("checkpoints/*/*"))
    project.make("quantise_gguf")
    (path,) = project.results.glob("checkpoints/*/*.gguf")
    assert end_tokens(path) == {1, 260}
    assert 0 <= project.pipeline().run.variants[0].predicted_bytes - path.stat().st_size < 1024


@pytest.mark.slow
def test_a_template_that_llama_cpp_cannot_render_is_refused_at_the_start(folder):
    (template := folder.parent / "own.jinja").write_text("{{ 'a b' | wordwrap(1) }}" + gguf_models.TEMPLATE)
    with pytest.raises(WinnowError, match="set chat_template to another"):
        project_for(folder).pipeline(chat_template=template)


@pytest.mark.slow
def test_a_model_that_llama_cpp_cannot_load_is_refused_at_the_start(tmp_path):
    folder = gguf_models.save("qwen3", tmp_path / "model", attention_bias=True)  # its Qwen3 has no such tensors
    with pytest.raises(WinnowError, match=r"(?s)can't load what its converter makes.*wrong number of tensors"):
        project_for(folder).pipeline()
