"""Fingerprints, rules and the manual all follow from the stages' descriptions."""

import json
import re
import runpy
import shutil
from dataclasses import dataclass, fields
from functools import cached_property

import pytest

from winnow.bundled import workflow_folder
from winnow.evaluate.code.benchmarks import RELEASES, GenerationOptions, smoke_release
from winnow.evaluate.harness import files as harness_files
from winnow.model import hub
from winnow.run.config.settings import MACHINE_KEYS, Settings, load_settings
from winnow.run.jobs.runner import make_in_process
from winnow.run.pipeline import Pipeline
from winnow.run.resolve import variants
from winnow.run.resolve.resolver import resolve
from winnow.stages.base.catalog import artifact_kinds
from winnow.stages.base.stage import Stage
from winnow.stages.write import Checkpoint
from winnow.store.files import read_record, write_record
from winnow.store.garbage import StoredArtifacts

import tiny
from paths import STORED

REMEASURED = ("heldout/", "fidelity/", "divergence/", "grades/")


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    """Return a function that resolves a config among the stored inputs, with the Hub's and lm-eval's versions fixed."""
    shutil.copytree(STORED / "inputs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("winnow.data.sources.hub.dataset_commit", lambda *_: "c0ffee")
    monkeypatch.setattr(harness_files, "version", lambda _: "0.4.13")

    def build(config):
        settings = load_settings(config)
        return Pipeline(settings, resolve(settings))

    return build


def stored_paths(pipeline):
    return sorted(path.relative_to(pipeline.results).as_posix() for path in pipeline.stored_results())


@pytest.mark.parametrize("case", json.loads((STORED / "5fe4d2b/keys.json").read_text()), ids=lambda case: case["run"])
def test_every_artifact_has_the_path_that_commit_5fe4d2b_gave_it(pipeline, case):
    built = pipeline({"method": "reap"} | case["config"])  # its default
    # Held-out tokens have labels now, so they and what is measured on them have a later version.
    # So have grades, since the code to grade is now found by scope.
    # And so has all that comes from `reconstruct` or a refit, which weight their tokens now.
    paths = (*stored_paths(built), *case["artifacts"])
    changed = set(stored_paths(built)) ^ set(case["artifacts"])
    assert changed == {path for path in paths if path.startswith(REMEASURED) or re.search("reconstruct|refit", path)}
    assert (built.report.run_key == case["run"]) == all(path.startswith("grades/") for path in changed)


# A run in which every key applies, and another value for each.
EVERYTHING = {
    "model": "with-mtp",
    "dataset": "a.jsonl:4,c.txt:2,org/rows:2",
    "method": "ream+refit",
    "benchmarks": "humaneval",
    "benchmark_data": "tasks",
    "decontaminate": [],
    "temperature": 0.5,
    "lm_eval_tasks": "piqa",
}
EVERY_KIND_OF_FORMAT = "source,fp8,int4,Q4_K_M,IQ1_M"  # the last is llama-quantize's, with an importance matrix
EVERY_STAGE = {"compare": "model", "format": EVERY_KIND_OF_FORMAT, "dataset": "org/rows:2,self-generated:2"}
OTHER_VALUES = {
    **{"model": "model", "trust_remote_code": True, "dtype": "float16"},
    **{"dataset": "a.jsonl:5", "columns": {"a.jsonl": {"text": "output"}}, "text_rows": "file", "max_download_gb": 2},
    **{"batch_size": 2, "seq_len": 64, "packing": False, "seed": 1, "decontaminate": "humaneval", "probe_tokens": 64},
    **{"ratio": 0.5, "method": "reap", "source_weights": {"a.jsonl": 2}, "multiple_of": 4, "protect": "super"},
    **{"merge_keep_router": True, "refit_tokens": 9000, "mtp": "drop", "fidelity": False, "heldout": "b.jsonl:1"},
    **{"benchmarks": "smoke", "benchmark_data": "other-tasks", "limit": 1, "lm_eval_tasks": "arc_easy"},
    **{"lm_eval_folder": "other-tasks", "baseline": False, "compare": "model", "prefill": False, "thinking": True},
    **{"max_new_tokens": 9, "temperature": 1, "top_p": 0.5, "samples": 2, "server_command": "env {checkpoint} {port}"},
    **{"off_calibration": "b.jsonl:1", "lm_eval_chat_template": True, "lm_eval_shots": 0, "lm_eval_metric": "acc"},
    "lm_eval_generation": "max_gen_toks=9",
    "format": "fp8",
    "chat_template": "none",
}
# See below, test_fit, test_budgets and test_added_text.
NOT_IN_THAT_RUN = (
    *("revision", "tolerance", "runtime", "quantiser", "tensor_types", "add_general_text"),
    *("fit_gb", "vram_gb", "ram_gb", "context"),
)
MACHINE_VALUES = {
    **{"results": "elsewhere", "device": "cpu", "gpus_per_job": 2, "shards": 2, "batch_tokens": 9, "max_memory_gb": 1},
    **{"max_host_memory_gb": 1, "compile": True, "save_seconds": 1, "server_requests": 1, "server_timeout": 1},
    "allow_unsandboxed": True,
    "gguf_converter": "elsewhere.py",
}


@pytest.fixture
def everything(pipeline, tmp_path, monkeypatch):
    """Return a function that resolves EVERYTHING with changes."""
    monkeypatch.setattr(variants, "predict_sizes", lambda *_: {})  # the stored model is too small for any format
    model = tiny.copy(tmp_path / "model", tmp_path / "with-mtp")
    tiny.edit_json(model / "config.json", num_nextn_predict_layers=1)
    tiny.edit_json(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["novel.Novel", None]})
    for folder, first in (("tasks", 0), ("other-tasks", 1)):
        (tmp_path / folder).mkdir()
        name = RELEASES["humaneval"].file_names[0].removesuffix(".gz")
        (tmp_path / folder / name).write_bytes(b"\n".join(smoke_release().splitlines()[first:]))
    return lambda **changes: pipeline(EVERYTHING | {"allow_unsandboxed": False} | changes)


@pytest.mark.parametrize("key", [key for key in Settings.model_fields if key not in NOT_IN_THAT_RUN])
def test_a_key_changes_a_stored_results_fingerprint_unless_it_is_a_machine_setting(everything, key):
    value = (MACHINE_VALUES if key in MACHINE_KEYS else OTHER_VALUES)[key]
    usual, changed = everything(), everything(**{key: value})
    assert getattr(usual.settings, key) != getattr(changed.settings, key)
    assert (stored_paths(usual) == stored_paths(changed)) == (key in MACHINE_KEYS)


@pytest.mark.parametrize("change", [{"tolerance": 0.1}, {"context": 64}])
def test_the_tolerance_and_the_context_change_only_the_report(everything, change):
    usual, changed = everything(), everything(**change)
    assert stored_paths(usual) == stored_paths(changed) and usual.report.key != changed.report.key


def test_an_lm_eval_option_changes_only_the_scores_of_its_task(everything):
    usual, changed = (
        set(stored_paths(everything(lm_eval_tasks="piqa,gsm8k", **options)))
        for options in ({}, {"lm_eval_shots": "gsm8k=8"})
    )
    assert {"gsm8k" in path for path in changed - usual if path.endswith(".json")} == {True}


def test_thinking_changes_lm_evals_scores_only_in_the_chat_template(everything):
    for is_chat in (False, True):
        keys = {
            everything(lm_eval_chat_template=is_chat, thinking=thinks).jobs("harness")[0].key
            for thinks in (False, True)
        }
        assert len(keys) == 1 + is_chat


def test_a_revision_changes_every_fingerprint(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "model_commit", lambda name, revision, key: f"commit of {revision}")
    monkeypatch.setattr(hub, "model_folder", lambda *_: tmp_path / "model")
    monkeypatch.setattr(hub, "is_fetched", lambda *_: True)
    config = {"model": "org/model", "dataset": "a.jsonl:4", "benchmarks": "smoke", "decontaminate": []}
    first, second = (set(stored_paths(pipeline(config | {"revision": name}))) for name in ("v1", "v2"))
    assert first and first.isdisjoint(second)


def test_the_quantiser_and_its_settings_change_only_the_gguf_files_that_read_data(everything):
    def keys(**changes):
        built = everything(**{"format": "int4,Q8_0,Q4_K_M", "ratio": 0} | changes)
        return {variant.format: job.key for variant, job in built.checkpoints.items()}.items()

    pins = ("attn=Q6_K", "attn=Q5_K", "attn=Q5_K,attn_k=Q6_K", "attn_k=Q6_K,attn=Q5_K")
    others = [keys(quantiser="llama.cpp"), *(keys(tensor_types=pinned) for pinned in pins)]
    assert all({name for name, _ in keys() & other} == {"int4", "Q8_0"} for other in others)
    others += [keys(**{key: OTHER_VALUES[key]}) for key in ("seed", "dataset", "dtype", "refit_tokens")]
    assert len({dict(other)["Q4_K_M"] for other in (keys(), *others)}) == 1 + len(others)


def every_job(everything, **changes):
    """Return the jobs of a run with every stage. It is given what would take a larger model or a real file."""
    built = everything(**EVERY_STAGE | changes)
    mixed = built.run.variants[0].model_copy(update={"format": "mixed"})
    rival = built.run.compared["model"].model_copy(update={"gguf_files": ["a.gguf"], "weights": "other"})
    more = {"variants": [*built.run.variants, mixed], "compared": built.run.compared | {"a.gguf": rival}}
    return Pipeline(built.settings, built.run.model_copy(update=more)).jobs()


def test_each_rule_has_the_inputs_of_its_stage(everything):
    text = "".join(path.read_text() for path in workflow_folder().glob("workflow/rules/*.smk"))
    rules = {}
    for stage, rule, body in re.findall(r'stage = stages\["(\w+)"\]\s+rule (\w+):(.*?)script:', text, re.DOTALL):
        assert stage == rule
        rules[rule] = set(re.findall(r'(\w+)=stage\.input\("\1"\)', body))
    needed = {}
    for job in every_job(everything, shards=2):
        needed.setdefault(job.name, set()).update(job.prerequisites())
    assert rules == needed
    assert rules.keys() == {name for name, kind in artifact_kinds().items() if issubclass(kind, Stage)}


def test_the_manuals_diagram_is_up_to_date(everything):
    docs = workflow_folder() / "docs"
    diagram = runpy.run_path(str(docs / "make_diagram.py"))["diagram"](every_job(everything))
    assert diagram in (docs / "architecture.md").read_text(), diagram


@dataclass(frozen=True, eq=False)
class CountFiles(Stage):
    """This is the new stage of CONTRIBUTING.md."""

    checkpoint: Checkpoint
    limit: int | None

    name = "count_files"
    output = "counts/{key}.json"

    @property
    def label(self):
        return self.checkpoint.label

    def make(self, job):
        write_record(self.path, {"files": len(list(self.checkpoint.location.iterdir())[: self.limit])})


class WithCounts(Pipeline):
    @cached_property
    def wanted(self):
        return [
            *super().wanted,
            *(CountFiles(self.host, job, self.settings.limit) for job in self.checkpoints.values()),
        ]


def test_a_new_stage_needs_only_its_description(pipeline):
    def with_new_stage(**changes):
        config = {"model": "model", "dataset": "a.jsonl:4", "seq_len": 32, "benchmarks": [], "decontaminate": []}
        usual = pipeline(config | changes)
        return WithCounts(usual.settings, usual.run)

    built = with_new_stage(limit=2)
    (job,) = built.jobs("count_files")
    assert make_in_process(built.run, [job])[-2:] == [*built.jobs("write_checkpoint"), job]
    assert read_record(job.path) == {"files": 2}
    assert job in built.report.inputs()["results"] and job.path in built.stored_results()
    assert job.path in StoredArtifacts(built.results, [CountFiles.output]).paths()
    for changes, is_same in (({"thinking": True}, True), ({"limit": 3}, False), ({"seed": 1}, False)):
        assert (with_new_stage(**{"limit": 2} | changes).jobs("count_files")[0].key == job.key) == is_same
    assert not any(hasattr(holder, "thinking") for holder in (job, job.host))


def given_settings(artifact):
    """Return the values of its fields that are plain data."""
    values = (getattr(artifact, field.name) for field in fields(artifact) if field.compare)
    return [value for value in values if isinstance(value, str | int | float | None | GenerationOptions)]


@pytest.mark.parametrize("key", OTHER_VALUES)
def test_no_kind_of_stage_leaves_a_setting_that_it_is_given_out_of_its_key(everything, key):
    def by_kind(**changes):
        kinds = {}
        for artifact in everything(**{"format": EVERY_KIND_OF_FORMAT, "ratio": "0,0.25"} | changes).artifacts:
            given, keys = kinds.setdefault(artifact.name, ([], set()))
            given.append(repr(given_settings(artifact)))
            keys.add(artifact.key)
        return {name: (sorted(given), keys) for name, (given, keys) in kinds.items()}

    usual, changed = by_kind(), by_kind(**{key: OTHER_VALUES[key]})
    stale = {
        name
        for name in usual.keys() & changed.keys()
        if usual[name] != changed[name] and usual[name][1] == changed[name][1]
    }
    assert not stale


@pytest.mark.parametrize(
    ("key", "stage"), [("refit_tokens", "quantise"), ("dtype", "importance"), ("seed", "generate_rows")]
)
def test_a_changed_default_changes_the_key(everything, monkeypatch, key, stage):
    def keys(**changes):
        config = {"format": "int4,Q4_K_M", "quantiser": "llama.cpp", "ratio": 0, "dataset": "self-generated:2"}
        return {job.key for job in everything(**config | changes).jobs(stage)}

    before, chosen = keys(), keys(**{key: OTHER_VALUES[key]})
    with monkeypatch.context() as patch:
        patch.setattr(Settings.model_fields[key], "default", OTHER_VALUES[key])
        Settings.model_rebuild(force=True)
        after = keys()
    Settings.model_rebuild(force=True)
    assert before and before.isdisjoint(after) and after == chosen and keys() == before


def test_the_data_decides_only_the_formats_that_read_it(everything):
    def keys(**changes):
        built = everything(format="fp8,int4,Q8_0,Q4_K_M,IQ1_M", ratio=0, **changes)
        return {variant.format: job.key for variant, job in built.checkpoints.items()}

    usual = keys()
    for key in ("seed", "seq_len", "dataset", "packing", "batch_size", "source_weights"):
        assert {name for name, _ in usual.items() & keys(**{key: OTHER_VALUES[key]}).items()} == {"fp8", "Q8_0"}
    assert keys(probe_tokens=64) == usual
