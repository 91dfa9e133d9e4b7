"""Checkpoints that bring model code."""

import pytest

from winnow.errors import WinnowError
from winnow.model.checkpoint.weights import Weights

import tiny
from project import Project

CODE = """
import os
from pathlib import Path

from torch import nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

Path(os.environ["RAN"]).touch()


class NovelConfig(Qwen3MoeConfig):
    model_type = "novel_moe"


class Novel(Qwen3MoeForCausalLM):
    config_class = NovelConfig


class Unobservable(Novel):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(8))


class Renamed(Novel):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = nn.Linear(2, 2)
"""


@pytest.fixture
def novel(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))

    def save(model_class):
        folder = tmp_path / "novel"
        tiny.load(checkpoint("qwen3")).save_pretrained(folder, save_original_format=False)
        tiny.tokenizer().save_pretrained(folder)
        (folder / "novel.py").write_text(f"{CODE}# {model_class}\n")  # transformers remembers classes by their code
        classes = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": f"novel.{model_class}"}
        tiny.edit_json(folder / "config.json", model_type="novel_moe", auto_map=classes)
        return folder

    return save


def test_it_does_not_run_unless_trusted(novel, tmp_path):
    with pytest.raises(WinnowError, match="set trust_remote_code=true"):
        Weights(novel("Novel"))
    assert not (tmp_path / "ran").exists()


def test_trusted_code_whose_experts_cannot_be_observed_is_refused(novel, tmp_path):
    with pytest.raises(WinnowError, match="where they can't be observed"):
        Project(tmp_path, novel("Unobservable")).make(trust_remote_code=True)


def test_step_3_5_is_refused_for_its_missing_class_and_then_for_its_code(novel):
    folder = novel("Renamed")  # like Step-3.5's code, it calls nothing `experts`
    tiny.edit_json(folder / "config.json", model_type="step3p5")
    with pytest.raises(WinnowError, match=r"step3p5 only as a part of step3p7.*trust_remote_code=true"):
        Weights(folder)
    with pytest.raises(WinnowError, match="outside transformers' experts interface"):
        Weights(folder, trust_remote_code=True)


def test_trusted_code_is_pruned_a_layer_at_a_time_and_keeps_its_files(novel, tmp_path):
    project = Project(tmp_path, novel("Novel"))
    project.make("write_checkpoint", trust_remote_code=True, max_memory_gb=2e-4)
    (folder,) = project.results.glob("checkpoints/*")
    assert (folder / "novel.py").read_text() == f"{CODE}# Novel\n"
    assert len(tiny.stored_tensors(folder)["model.layers.2.mlp.experts.down_proj"]) == 6
    assert not list(project.results.glob("scratch/*"))
