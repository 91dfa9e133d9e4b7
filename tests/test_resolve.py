import gzip
import time

import pytest

from winnow.config import load_settings
from winnow.errors import WinnowError
from winnow.evaluate.benchmarks import RELEASES, Release, smoke_release
from winnow.pipeline.artifacts import Artifacts
from winnow.resolve import task_files
from winnow.resolve.resolver import resolve

import hub_stand_in
import tiny


@pytest.fixture
def resolved(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiny.copy(checkpoint("granite"), tmp_path / "model")
    tiny.write_rows(tmp_path / "a.jsonl")
    return lambda **config: Artifacts(resolve(load_settings({"model": "model", "dataset": "a.jsonl:4"} | config)))


@pytest.fixture
def releases(tmp_path):
    """A folder with files named as EvalPlus's are."""
    (tmp_path / "releases").mkdir()
    for release in RELEASES.values():
        (tmp_path / "releases" / release.file_names[0]).write_bytes(gzip.compress(smoke_release()))
    return tmp_path / "releases"


def keys(artifacts):
    (variant,) = artifacts.variants
    return {
        "tokens": list(artifacts.tokens),
        "statistics": artifacts.statistics.popitem()[1],
        **{kind: getattr(variant, kind) for kind in ("plan", "checkpoint", "fidelity")},
        "original's answers": artifacts.evaluations[0].answers,
        "answers": artifacts.evaluations[1].answers,
    }


def changed(before, after):
    return {kind for kind in before if before[kind] != after[kind]}


ANSWERS = {"answers", "original's answers"}
FROM_PLAN = {"plan", "checkpoint", "fidelity", "answers"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"device": "cpu", "batch_tokens": 9, "max_memory_gb": 1, "mtp": "drop", "merge_keep_router": True}, set()),
        ({"text_rows": "file", "max_download_gb": 9}, set()),
        ({"top_p": 0.5, "server_requests": 1, "gpus_per_job": 1, "max_new_tokens": 768, "prefill": True}, set()),
        ({"compare": "model", "lm_eval_tasks": "piqa"}, set()),
        ({"limit": 3}, ANSWERS),
        ({"prefill": False}, ANSWERS),
        ({"thinking": True}, ANSWERS),
        ({"temperature": 0.5}, ANSWERS),
        ({"server_command": "env {checkpoint} {port}"}, ANSWERS),
        ({"heldout": "a.jsonl:1"}, {"fidelity"}),
        ({"method": "reap+refit"}, FROM_PLAN - {"plan"}),
        ({"protect": "super"}, FROM_PLAN),
        ({"multiple_of": 4}, FROM_PLAN),
        ({"dtype": "bfloat16"}, FROM_PLAN | {"statistics", "original's answers"}),
        ({"seed": 1}, FROM_PLAN | {"statistics", "tokens"}),
    ],
)
def test_a_setting_redoes_just_what_depends_on_it(resolved, config, expected):
    assert changed(keys(resolved()), keys(resolved(**config))) == expected


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("README.md", {"checkpoint"}),
        ("generation_config.json", {"checkpoint", "answers", "original's answers"}),
        ("config.json", FROM_PLAN | {"statistics", "original's answers"}),
        ("chat_template.jinja", FROM_PLAN | {"statistics", "original's answers", "tokens"}),
    ],
)
def test_a_models_file_redoes_just_what_depends_on_it(resolved, tmp_path, file, expected):
    before = keys(resolved())
    with (tmp_path / "model" / file).open("a") as opened:
        opened.write("\n")
    assert changed(before, keys(resolved())) == expected


def test_getting_the_benchmarks_later_redoes_no_checkpoint_and_says_so(resolved, releases):
    before, after = resolved(), resolved(benchmark_data=str(releases))
    assert (list(before.run.benchmarks), list(after.run.benchmarks)) == (["smoke"], ["humaneval", "mbpp"])
    assert before.variants == after.variants
    assert "decontaminate=[humaneval,mbpp]" in after.run.notices[0]
    assert list(resolved(dataset="python-stdlib:1").run.sources[0].decontaminate) == ["humaneval", "mbpp"]


def test_a_task_file_that_was_cut_short_is_written_again(resolved):
    artifacts = resolved()
    path = artifacts.task_file(artifacts.run.benchmarks["smoke"])
    path.write_bytes(smoke_release().splitlines()[0])
    resolved()
    assert path.read_bytes() == smoke_release()


def test_a_failed_download_is_tried_again_later(resolved, releases, monkeypatch):
    served = {}
    with hub_stand_in.serve(served) as (endpoint, _):
        url = property(lambda release: f"{endpoint}/eval/plus/resolve/main/{release.file_names[0]}")
        monkeypatch.setattr(Release, "url", url)
        monkeypatch.setattr(task_files, "is_offline_mode", lambda: False)
        assert list(resolved().run.benchmarks) == ["smoke"]
        served["eval/plus"] = releases
        assert list(resolved().run.benchmarks) == ["smoke"]
        later = time.time() + 3601
        monkeypatch.setattr(time, "time", lambda: later)
        assert list(resolved().run.benchmarks) == ["humaneval", "mbpp"]


def test_folders_and_patterns_give_their_data_files_in_order(resolved, tmp_path):
    (tmp_path / "my [rows]/.backup").mkdir(parents=True)
    for name in ("b.CSV", "a.jsonl.gz", ".backup/a.jsonl", "README.md", "LICENSE.txt", "photo.png"):
        tiny.write_rows(tmp_path / "my [rows]" / name)

    def names(spec):
        return [file.name for file in resolved(dataset=spec).run.sources[0].files]

    assert names("my [rows]/:1") == names("my */*:1") == ["a.jsonl.gz", "b.CSV"]
    assert names("**/[b-c].*:1") == ["b.CSV"]
    for spec, cause in (("my [rows]/photo.png:1", "no known format"), ("*.csv:1", "no such file")):
        with pytest.raises(WinnowError, match=cause):
            names(spec)


def test_columns_and_weights_redo_only_what_they_touch(resolved, tmp_path):
    tiny.write_rows(tmp_path / "b.jsonl", seed=1)
    both = {"dataset": "a.jsonl:4,b.jsonl:4"}
    usual, weighted = resolved(**both), resolved(**both, source_weights={"a.jsonl": 2})
    assert usual.statistics == weighted.statistics and usual.variants[0].plan != weighted.variants[0].plan
    assert resolved(**both, source_weights="a.jsonl:1").variants == usual.variants
    renamed = resolved(**both, columns={"b.jsonl": {"text": "output"}})
    assert [source.spec.name for key, source in renamed.tokens.items() if key in usual.tokens] == ["a.jsonl"]


def test_one_file_under_two_names_is_refused(resolved):
    with pytest.raises(WinnowError, match="hold the same rows"):
        resolved(dataset="a.jsonl:1,./a.jsonl:2")
