import gzip
import time

import pytest

from winnow.errors import WinnowError
from winnow.evaluate.code.benchmarks import RELEASES, Release, smoke_release
from winnow.run.config.settings import load_settings
from winnow.run.pipeline import Pipeline
from winnow.run.resolve import task_files
from winnow.run.resolve.devices import host_devices, visible_devices
from winnow.run.resolve.resolver import resolve
from winnow.store.files import write_record

import hub_stand_in
import tiny


@pytest.fixture
def resolved(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiny.copy(checkpoint("granite"), tmp_path / "model")
    tiny.write_rows(tmp_path / "a.jsonl")

    def pipeline(**config):
        settings = load_settings({"model": "model", "dataset": "a.jsonl:4", "method": "reap"} | config)
        return Pipeline(settings, resolve(settings))

    return pipeline


@pytest.fixture
def releases(tmp_path):
    """Return a folder with files named as EvalPlus's are."""
    (tmp_path / "releases").mkdir()
    for release in RELEASES.values():
        (tmp_path / "releases" / release.file_names[0]).write_bytes(gzip.compress(smoke_release()))
    return tmp_path / "releases"


def keys_of(pipeline, name):
    return [artifact.key for artifact in pipeline.artifacts if artifact.name == name]


def keys(pipeline):
    original_answers, answers, *_ = keys_of(pipeline, "generate")
    return {
        "tokens": keys_of(pipeline, "sample_calibration"),
        "statistics": keys_of(pipeline, "statistics"),
        "plan": keys_of(pipeline, "plan_variant"),
        "checkpoint": keys_of(pipeline, "write_checkpoint"),
        "fidelity": keys_of(pipeline, "fidelity")[0],  # those of `compare` follow
        "original's answers": original_answers,
        "answers": answers,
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


def test_getting_the_benchmarks_later_changes_no_key(resolved, releases):
    before, after = resolved(), resolved(benchmark_data=str(releases))
    assert (list(before.run.benchmarks), list(after.run.benchmarks)) == (["smoke"], ["humaneval", "mbpp"])
    assert keys_of(before, "write_checkpoint") == keys_of(after, "write_checkpoint")
    assert after.jobs("sample_calibration")[0].scored_tasks.names == ["humaneval", "mbpp"]
    assert list(resolved(dataset="python-stdlib:1").run.sources[0].decontaminate) == ["humaneval", "mbpp"]


def test_a_task_file_that_was_cut_short_is_written_again(resolved):
    path = resolved().jobs("generate")[0].task_file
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
    assert changed(keys(usual), keys(weighted)) == FROM_PLAN
    assert keys(resolved(**both, source_weights="a.jsonl:1")) == keys(usual)
    renamed = resolved(**both, columns={"b.jsonl": {"text": "output"}})
    assert [job.title for job in renamed.jobs("sample_calibration") if job.key in keys(usual)["tokens"]] == ["a.jsonl"]


def test_one_file_under_two_names_is_refused(resolved):
    with pytest.raises(WinnowError, match="hold the same rows"):
        resolved(dataset="a.jsonl:1,./a.jsonl:2")


def test_trust_remote_code_decides_the_tokens_only_where_the_tokenizer_has_code(resolved, tmp_path):
    assert changed(keys(resolved()), keys(resolved(trust_remote_code=True))) == set()
    tiny.edit_json(tmp_path / "model/tokenizer_config.json", auto_map={"AutoTokenizer": ["novel.Novel", None]})
    assert "tokens" in changed(keys(resolved()), keys(resolved(trust_remote_code=True)))


def test_max_download_gb_redoes_nothing_while_a_source_is_still_fetched_whole(resolved, monkeypatch):
    monkeypatch.setattr("winnow.data.sources.hub.dataset_commit", lambda *_: "c0ffee")
    first = resolved(dataset="org/rows:4")
    fetched = {"source": "org/rows", "commit": "c0ffee", "is_whole": True, "size_bytes": 10**8, "max_download_gb": 0.5}
    write_record(first.jobs("fetch_rows")[0].path, fetched)
    for limit_gb, is_redone in ((9, False), (0.2, False), (0.05, True)):
        assert (keys(resolved(dataset="org/rows:4", max_download_gb=limit_gb)) != keys(first)) == is_redone


@pytest.fixture
def gpu_host(tmp_path, monkeypatch):
    """Return a function that lists the devices of a host with an NVIDIA GPU's file, whose torch runs `code`."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def devices(code):
        (tmp_path / "torch.py").write_text(code)
        return host_devices(None, tmp_path)

    return devices


def test_a_failed_device_probe_stops_the_run_and_names_the_cause(gpu_host):
    with pytest.raises(WinnowError, match=r"libcuda\.so is missing.*device=cpu"):
        gpu_host("raise ImportError('libcuda.so is missing')")


def test_a_gpu_that_torch_cannot_use_gives_a_notice(gpu_host):
    devices, (notice,) = gpu_host("class accelerator: current_accelerator = lambda check_available: None")
    assert not devices.ids and "torch can't use" in notice


def test_amds_variable_goes_before_nvidias_as_in_torch(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5")
    assert (visible_devices().variable, visible_devices().ids) == ("HIP_VISIBLE_DEVICES", ["4", "5"])


def test_a_renamed_file_keeps_its_keys_even_without_the_pins(resolved, tmp_path):
    before = resolved(dataset="a.jsonl:4")
    (tmp_path / "a.jsonl").rename(tmp_path / "chats.jsonl")
    (before.results / "pins.json").unlink()
    assert keys(resolved(dataset="chats.jsonl:4")) == keys(before)
