"""Each long stage goes on from its last save, and ends as if it had never stopped."""

import pytest
from torch.testing import assert_close

from winnow.checkpoint.write import write_checkpoint
from winnow.evaluate.benchmarks import parse_tasks, smoke_release
from winnow.evaluate.generate import generate_answers
from winnow.evaluate.grade import Grader
from winnow.evaluate.prompt_set import PromptSet
from winnow.inference.load import open_model
from winnow.methods.refit import refit_layers, split_sequences
from winnow.observe.observer import observe
from winnow.saves import Saves
from winnow.tensors import shards

import planning
import tiny

SOURCES = [tiny.tokens([16, 3, 9, 12, 16]), tiny.tokens([16, 7, 9], seed=1)]
TASKS = parse_tasks(smoke_release(), "smoke")[:4]
EXACT = {"rtol": 0, "atol": 0}


class Killed(BaseException):
    pass


class DyingSaves(Saves):
    def offer(self, save):
        super().offer(save)
        raise Killed


def one_unit_at_a_time(work, folder):
    """Kills `work` after every save. Returns all that it yielded, and how many attempts that took."""
    found = []
    for attempt in range(1, 30):
        try:
            for item in work(DyingSaves(folder, 0), attempt):
                found.append(item)
            return found, attempt
        except Killed:
            continue
    raise AssertionError("it makes no progress")


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "glm_moe_dsa"])
def test_observation(tmp_path, model_type, is_resident):
    folder = tiny.synthetic(model_type, tmp_path / "model")
    memory = {} if is_resident else {"memory_bytes": tiny.too_little_memory(folder)}

    def work(saves, attempt):
        runner = tiny.runner(folder, batch_tokens=32 if attempt == 1 else 64, **memory)  # as on a larger machine
        for own in observe(runner, SOURCES, 20, 0, int, saves=saves):
            yield own.source, own.layer, vars(own.statistics), vars(own.probe)

    found, attempts = one_unit_at_a_time(work, tmp_path / "saves")
    assert_close(found, list(work(None, 1)), **EXACT)
    assert attempts == 1 + (5 if is_resident else tiny.runner(folder).depth)


def test_a_save_that_is_damaged_or_of_another_mode_is_not_used(checkpoint, tmp_path):
    def work(saves, **machine):
        seen = observe(tiny.runner(checkpoint("glm"), batch_tokens=32, **machine), SOURCES, 20, 0, int, saves=saves)
        return {(own.source, own.layer): own.statistics.count for own in seen}

    with pytest.raises(Killed):
        work(DyingSaves(tmp_path, 0), memory_bytes=tiny.too_little_memory(checkpoint("glm")))
    assert_close(work(Saves(tmp_path)), work(None))
    (saved,) = tmp_path.iterdir()
    saved.write_bytes(saved.read_bytes()[:-9])
    assert_close(work(Saves(tmp_path), memory_bytes=tiny.too_little_memory(checkpoint("glm"))), work(None))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma4_text"])
def test_refit(tmp_path, model_type):
    folder = tiny.synthetic(model_type, tmp_path / "model")
    planned = planning.plan(folder, planning.evidence(folder, SOURCES[0]), "reap", 4)
    sequences = split_sequences([(tiny.tokens([64, 50] * 6), 1)], 10**6, 0)

    def work(saves, _):
        return (
            own[:2] for own in refit_layers(tiny.runner(folder, batch_tokens=256), planned.layer, *sequences, saves)
        )

    found, attempts = one_unit_at_a_time(work, tmp_path / "saves")
    assert_close(found, list(work(None, 1)), **EXACT)
    assert attempts == 1 + tiny.runner(folder).depth and any(tensors for _, tensors in found[1:])


def test_writing(checkpoint, tmp_path, monkeypatch):
    planned = planning.plan(checkpoint("glm"), planning.evidence(checkpoint("glm"), SOURCES[0]), "reap", 4)
    write_checkpoint(planned, tmp_path / "whole", {"settings": {}})
    write, written = shards.write_shard, []

    def dying(path, *arguments):
        write(path, *arguments)
        written.append(path)
        if len(written) == 3:
            raise Killed

    monkeypatch.setattr(shards, "write_shard", dying)
    with pytest.raises(Killed):
        write_checkpoint(planned, tmp_path / "resumed", {"settings": {}}, tmp_path / "draft")
    assert not (tmp_path / "resumed").exists()
    (tmp_path / "draft/half.safetensors.7.partial").touch()
    write_checkpoint(planned, tmp_path / "resumed", {"settings": {}}, tmp_path / "draft")
    whole, resumed = (
        {path.name: path.read_bytes() for path in (tmp_path / own).iterdir()} for own in ("whole", "resumed")
    )
    assert resumed == whole and len(written) == 1 + sum(name.endswith(".safetensors") for name in whole)


@pytest.mark.parametrize("temperature", [0, 1])
def test_generation_keeps_answers_that_were_only_begun(checkpoint, temperature):
    model = open_model(checkpoint("qwen3"), False).load(tiny.compute())
    prompt_set = PromptSet(
        tiny.tokenizer(None), "smoke", TASKS, tiny.settings(max_new_tokens=9, temperature=temperature)
    )
    begun, passes = {}, []

    def tick():
        passes.append(1)
        if len(passes) == 5:
            raise Killed

    def answers(*progress):
        given = generate_answers(model, tiny.compute(10**4), prompt_set, prompt_set.questions, "test", *progress)
        return {answer["task_id"]: answer for answer in given}

    with pytest.raises(Killed):
        answers(begun, tick)
    assert answers(begun, tick) == answers() and len(passes) == 9


def test_grading(tmp_path):
    answers = [{"task_id": task["task_id"], "code": task["prompt"] + task["canonical_solution"]} for task in TASKS[:2]]
    found, attempts = one_unit_at_a_time(
        lambda saves, _: Grader("smoke", 1, True, saves).grade(TASKS, answers), tmp_path
    )
    assert ([verdict["plus"] for verdict in found], attempts) == (["pass"] * 2, 3)
