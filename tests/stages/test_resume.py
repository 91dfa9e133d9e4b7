"""Each long stage goes on from its last save, and ends as if it had never stopped."""

import json

import pytest
import torch
from torch.testing import assert_close

from winnow.evaluate.code.answers import generate_answers
from winnow.evaluate.code.benchmarks import parse_tasks, smoke_release
from winnow.evaluate.code.grade import Grader
from winnow.evaluate.code.prompts import PromptSet
from winnow.evaluate.inference.load import open_model
from winnow.model.tensors import files, snapshot
from winnow.model.tensors.files import write_tensors
from winnow.prune.checkpoint.refit_files import refit_file
from winnow.prune.checkpoint.write import write_checkpoint
from winnow.prune.methods.calibration import Weighted, split_sequences
from winnow.prune.observe.observer import observe
from winnow.prune.observe.probe import probe_weights
from winnow.prune.refit.layers import refit_layers
from winnow.prune.refit.write import write_refit
from winnow.store.saves import Saves

import planning
import tiny

SOURCES = [tiny.tokens([16, 3, 9, 12, 16]), tiny.tokens([16, 7, 9], seed=1)]
TASKS = parse_tasks(smoke_release(), "smoke")[:4]
EXACT = {"rtol": 0, "atol": 0}


class Killed(BaseException):
    pass


class DyingSaves(Saves):
    def offer(self, save, size_bytes=0):
        super().offer(save, size_bytes)
        raise Killed


def one_unit_at_a_time(work, folder):
    """Kill `work` after every save. Return all that it yielded, and how many attempts that took."""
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
    folder = tiny.shared(model_type)
    memory = {} if is_resident else {"memory_bytes": tiny.too_little_memory(folder)}

    def work(saves, attempt):
        runner = tiny.runner(folder, batch_tokens=32 if attempt == 1 else 64, **memory)  # as on a larger machine
        for seen in observe(runner, SOURCES, 20, 0, saves=saves):
            yield seen.source, seen.layer, vars(seen.statistics), vars(seen.probe)

    found, attempts = one_unit_at_a_time(work, tmp_path / "saves")
    assert_close(found, list(work(None, 1)), **EXACT)
    assert attempts == 1 + (5 if is_resident else tiny.runner(folder).depth)


def test_a_save_may_hold_an_empty_probe(tmp_path):
    def work(saves, _):
        runner = tiny.runner(tiny.shared("qwen3_moe"), batch_tokens=32)
        return (vars(seen.probe) for seen in observe(runner, SOURCES[:1], 1, 1, saves=saves))

    assert not probe_weights(SOURCES[0].attention_mask, 1, 1)[:2].any()  # the first batch
    assert_close(one_unit_at_a_time(work, tmp_path)[0], list(work(None, 1)), **EXACT)


def streamed_observation(saves, **machine):
    folder = tiny.shared("qwen3_moe")
    runner = tiny.runner(folder, **{"batch_tokens": 32, "memory_bytes": tiny.too_little_memory(folder)} | machine)
    return {(seen.source, seen.layer): vars(seen.statistics) for seen in observe(runner, SOURCES, 20, 0, saves=saves)}


@pytest.fixture(scope="module")
def uninterrupted():
    return streamed_observation(None)


@pytest.fixture
def pieces(tmp_path, monkeypatch):
    """Return the files of a save after the first layer, with room for one batch in each."""
    monkeypatch.setattr(snapshot, "PIECE_BYTES", 32 * 32 * 4)
    with pytest.raises(Killed):
        streamed_observation(DyingSaves(tmp_path, 0))
    return sorted(tmp_path.glob("*.safetensors"))


def test_a_save_comes_in_bounded_pieces_and_replaces_the_last(pieces, uninterrupted, tmp_path):
    assert len(pieces) == 5 and max(piece.stat().st_size for piece in pieces) < snapshot.PIECE_BYTES + 300  # a header
    with pytest.raises(Killed):
        streamed_observation(DyingSaves(tmp_path, 0))
    assert len(list(tmp_path.glob("*.safetensors"))) == 5 and not any(piece.exists() for piece in pieces)
    later = {key: statistics for key, statistics in uninterrupted.items() if key[1] >= 2}
    assert_close(streamed_observation(Saves(tmp_path)), later, **EXACT)


def test_a_kill_during_a_save_leaves_the_one_before(pieces, uninterrupted, tmp_path, monkeypatch):
    def dying(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(snapshot, "write_record", dying)
        streamed_observation(Saves(tmp_path, 0))
    later = {key: statistics for key, statistics in uninterrupted.items() if key[1] >= 1}
    assert_close(streamed_observation(Saves(tmp_path)), later, **EXACT)
    assert sorted(tmp_path.glob("*.safetensors")) == pieces


def skip_a_layer(piece):
    index = json.loads(piece.with_name("snapshot.json").read_text())
    tiny.edit_json(piece.with_name("snapshot.json"), record=index["record"] | {"reached": [0, 2]})


def save_as_one_file(piece):
    Saves(piece.parent).clear()
    record = {"mode": "float32, a layer at a time", "batch_tokens": 32, "reached": [0, 1], "unfinished": []}
    write_tensors(piece.with_name("runner.safetensors"), {"stream.0.0": torch.ones(2, 16, 32)}, **record)


def save_as_release_0_6(piece):
    """Its refit counted layers alone, and put the streams in another order."""
    tensors = {"stream.0.0": files.Pending.of(torch.ones(2, 16, 32))}
    snapshot.write_snapshot(
        piece.parent, tensors, {"mode": "float32, a layer at a time", "batch_tokens": 32, "reached": 1}
    )


DAMAGE = {
    "a piece cut short": lambda piece: piece.write_bytes(piece.read_bytes()[:-9]),
    "a changed number": lambda piece: piece.write_bytes(piece.read_bytes()[:-4] + b"\0\0\0\x40"),
    "a missing piece": lambda piece: piece.unlink(),
    "an index cut short": lambda piece: piece.with_name("snapshot.json").write_text("{"),
    "a changed index": skip_a_layer,
    "release 0.2.0": save_as_one_file,
    "release 0.6.0": save_as_release_0_6,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_save_is_deleted_and_its_work_done_again(pieces, uninterrupted, tmp_path, caplog, damage):
    damage(pieces[-1])
    assert_close(streamed_observation(Saves(tmp_path)), uninterrupted, **EXACT)
    assert caplog.text.count("saved progress can't be used") == 1 and not list(tmp_path.iterdir())


def test_a_save_of_another_mode_is_not_used(pieces, uninterrupted, tmp_path, caplog):
    assert_close(streamed_observation(Saves(tmp_path), memory_bytes=10**9), uninterrupted)
    assert "that attempt ran in float32, a layer at a time" in caplog.text


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma4_text"])
def test_refit(tmp_path, model_type):
    folder = tiny.shared(model_type)
    planned = planning.plan(folder, planning.evidence(folder, SOURCES[0]), "reap", 4)
    sequences = split_sequences([Weighted.evenly(tiny.tokens([64, 50] * 6))], 10**6, 0)

    def work(saves, _):
        layers = refit_layers(tiny.runner(folder, batch_tokens=256), planned, *sequences, saves)
        return ((index, tensors) for index, tensors, _ in layers)

    found, attempts = one_unit_at_a_time(work, tmp_path / "saves")
    assert_close(found, list(work(None, 1)), **EXACT)
    assert attempts == 1 + tiny.runner(folder).depth and any(tensors for _, tensors in found[1:])


def test_a_refit_whose_layer_file_is_gone_does_not_go_on_beyond_it(tmp_path, caplog):
    folder = tiny.shared("qwen3_moe")
    planned = planning.plan(folder, planning.evidence(folder, SOURCES[0]), "reap", 4)

    def attempt():
        arguments = [Weighted.evenly(SOURCES[0])], tmp_path / "layers", Saves(tmp_path / "saves", 0)
        record = write_refit(tiny.runner(folder), planned, *arguments, refit_tokens=10**6, seed=0)
        return record, {path.name: path.read_bytes() for path in (tmp_path / "layers").iterdir()}

    whole = attempt()
    refit_file(tmp_path / "layers", 1).unlink()
    assert attempt() == whole and "the file of layer 1 is gone" in caplog.text


def test_writing(checkpoint, tmp_path, monkeypatch):
    planned = planning.plan(checkpoint("glm"), planning.evidence(checkpoint("glm"), SOURCES[0]), "reap", 4)
    write_checkpoint(planned, tmp_path / "whole", {"settings": {}})
    write, written = files.write_shard, []

    def dying(path, *arguments):
        write(path, *arguments)
        written.append(path)
        if len(written) == 3:
            raise Killed

    monkeypatch.setattr(files, "write_shard", dying)
    with pytest.raises(Killed):
        write_checkpoint(planned, tmp_path / "resumed", {"settings": {}}, tmp_path / "draft")
    assert not (tmp_path / "resumed").exists()
    (tmp_path / "draft/half.safetensors.7.partial").touch()
    write_checkpoint(planned, tmp_path / "resumed", {"settings": {}}, tmp_path / "draft")
    whole, resumed = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("whole", "resumed")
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
