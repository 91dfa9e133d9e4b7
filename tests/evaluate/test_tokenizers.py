"""Test tokenizers as people save them: as a SentencePiece model alone, or with EOS after every text."""

import io
import json

import pytest
import sentencepiece
from lm_eval.api.instance import Instance
from safetensors.torch import load_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, ByT5Tokenizer

from winnow.data.chat.render import drop_appended_tokens, load_tokenizer
from winnow.evaluate.harness.models import LoadedModel, ServedModel
from winnow.evaluate.inference.load import open_model
from winnow.evaluate.servers.client import serving

import tiny
from generating import server_options
from project import Project
from server_stand_in import command

TEXT = "sift the grain from the chaff"


def with_sentencepiece(source, folder, **config):
    """Copy a model, and give it a tokenizer.model in place of its tokenizer. Return SentencePiece's reader."""
    tiny.copy(source, folder)
    (folder / "tokenizer.json").unlink()
    lines, trained = (f"{TEXT} {number} and toss it in the wind" for number in range(99)), io.BytesIO()
    options = {"vocab_size": 60, "model_type": "bpe", "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=trained, **options)
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())


def appending(source, folder):
    tokenizer = tiny.tokenizer()
    ends = [("<s>", 0), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    tokenizer.save_pretrained(tiny.copy(source, folder))
    assert AutoTokenizer.from_pretrained(folder).encode(TEXT)[-1] == 1
    return folder


def test_a_folder_with_only_tokenizer_model_is_sampled_as_sentencepiece_reads_it(checkpoint, tmp_path):
    reader = with_sentencepiece(checkpoint("mixtral"), tmp_path / "model")
    (tmp_path / "one.txt").write_text(TEXT)
    project = Project(tmp_path, "model")
    project.make("write_checkpoint", dataset="one.txt:1", packing=False, fidelity=False)
    (tokens,), (written,) = map(load_file, project.results.glob("tokens/*")), project.results.glob("checkpoints/*")
    expected = reader.encode(TEXT, add_bos=True, add_eos=True)
    assert tokens["input_ids"][tokens["attention_mask"].bool()].tolist() == expected
    assert load_tokenizer(written, False).encode(TEXT) == expected[:-1]


def test_no_kind_of_tokenizer_appends_eos(checkpoint, tmp_path):
    reader = with_sentencepiece(checkpoint("mixtral"), tmp_path / "a", add_eos_token=True)
    assert AutoTokenizer.from_pretrained(tmp_path / "a").encode(TEXT)[-1] == reader.eos_id()
    assert load_tokenizer(tmp_path / "a", False).encode(TEXT) == reader.encode(TEXT, add_bos=True)
    in_python = ByT5Tokenizer()
    drop_appended_tokens(in_python)
    assert in_python(["ab"])["input_ids"] == [[ord("a") + 3, ord("b") + 3]]


def test_lm_eval_scores_as_it_does_without_the_appended_eos(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = appending(checkpoint("glm"), tmp_path / "model")
    weights = open_model(folder, False).load(tiny.compute())
    choices = [Instance("loglikelihood", {}, ("sift the", word), 0) for word in (" grain", " chaff")]
    saying = [Instance("generate_until", {}, (TEXT, {"until": ["\n"], "max_gen_toks": 4}), 0)]
    usual = LoadedModel(weights, tiny.tokenizer(), 128)
    expected = pytest.approx([log_p for log_p, _ in usual.loglikelihood(choices)], abs=1e-3)
    loaded = LoadedModel(weights, load_tokenizer(folder, False), 128)
    assert [log_p for log_p, _ in loaded.loglikelihood(choices)] == expected
    assert loaded.generate_until(saying) == usual.generate_until(saying)
    with serving(server_options(server_command=command("weights")), folder, 1, tmp_path / "log") as server:
        served = ServedModel(server, folder, None)
        assert [log_p for log_p, _ in served.loglikelihood(choices)] == expected
        served.generate_until(saying)
    sent = json.loads((tmp_path / "requests.jsonl").read_text().splitlines()[-1])
    assert sent["prompt"] == tiny.tokenizer().encode(TEXT)


def test_only_such_a_tokenizers_stored_answers_are_made_again(checkpoint, tmp_path):
    project = Project(tmp_path, checkpoint("granite"))
    with_sentencepiece(checkpoint("granite"), tmp_path / "a", add_eos_token=True)
    with_sentencepiece(checkpoint("granite"), tmp_path / "b")
    models = (checkpoint("granite"), appending(checkpoint("granite"), tmp_path / "c"), "a", "b")
    usual, *others = (project.pipeline(model=model).run.model.generation for model in models)
    assert [digest == usual for digest in others] == [False, False, True]
