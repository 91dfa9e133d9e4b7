"""Test Hub datasets, through the real `datasets` library and a stand-in for the Hub. The rows are made up here."""

import gzip
import json
import os
import random
import statistics
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import yaml
from safetensors.torch import load_file

import hub_stand_in
import tiny
from paths import ROOT
from project import Project
from sampling import TEMPLATES

RECIPE = ROOT / "config/qwen3-30b-a3b.yaml"


def publish(folder, subsets):
    """Write a dataset repository. `subsets` gives each split's files by name, and each file's rows."""
    folder.mkdir()
    configs = []
    for subset, splits in subsets.items():
        configs.append({"config_name": subset, "data_files": [{"split": s, "path": list(splits[s])} for s in splits]})
        for name, rows in (file for files in splits.values() for file in files.items()):
            lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
            if name.endswith(".parquet"):
                pd.DataFrame(rows).to_parquet(folder / name, row_group_size=100, compression=None)
            elif name.endswith(".zst"):
                (folder / name).write_bytes(pa.compress(lines, "zstd", asbytes=True))
            elif name.endswith(".csv"):
                pd.DataFrame(rows).to_csv(folder / name, index=False)
            else:
                forms = {".gz": gzip.compress(lines), ".json": json.dumps(rows).encode(), ".jsonl": lines}
                (folder / name).write_bytes(forms[Path(name).suffix])
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    return folder


def evol(number):
    return {"instruction": f"Sift {number}", "output": "print('grain')\n" * 99}


def xlam(number):
    tools = [{"name": "sift", "description": "D" * 999, "parameters": {"n": {"type": "int", "description": "N"}}}]
    answers = [{"name": "sift", "arguments": {"n": number}}]
    return {"id": number, "query": "Sift", "answers": json.dumps(answers), "tools": json.dumps(tools)}


def thoughts(subject, number):
    turns = [("user", f"{number}?"), ("assistant", f"<think>\n{f'{subject} ' * 999}\n</think>\nSo.")]
    return {"messages": [{"content": text, "role": role} for role, text in turns], "num_tokens": 1, "source": subject}


def trajectory(split, number):
    call = {"id": f"x{number}", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
    step = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": f"{split} " * 99}], "tool_call_ids": [call["id"]]},
    ]
    turns = [{"role": "system", "content": "." * 3000}, {"role": "user", "content": f"Mend {number}"}, *step * 40]
    return {"messages": json.dumps(turns), "instance_id": str(number), "resolved": True}


@pytest.mark.slow
def test_the_published_six_source_recipe_runs_unchanged(tmp_path, checkpoint):
    subjects, splits = ("all", "code", "math", "science"), ("tool", "xml", "ticks")
    repositories = {
        "theblackcat102/evol-codealpaca-v1": {"default": {"train": {"train.jsonl": list(map(evol, range(300)))}}},
        "Salesforce/xlam-function-calling-60k": {"default": {"train": {"xlam.json": list(map(xlam, range(300)))}}},
        "open-r1/Mixture-of-Thoughts": {
            name: {"train": {f"{name}.parquet": [thoughts(name, n) for n in range(99)]}} for name in subjects
        },
        "SWE-bench/SWE-smith-trajectories": {
            "default": {name: {f"{name}.parquet": [trajectory(name, n) for n in range(50)]} for name in splits}
        },
    }
    served = {name: publish(tmp_path / name.split("/")[0], subsets) for name, subsets in repositories.items()}
    model = tiny.copy(checkpoint("qwen3"), tmp_path / "model")
    tiny.tokenizer(TEMPLATES["dict"]).save_pretrained(model)
    project = Project(tmp_path, model)
    project.config = {"model": model, "fidelity": "false", "benchmarks": "[]", "decontaminate": "[]"}
    with hub_stand_in.serve(served) as (endpoint, downloads):
        project.environment |= hub_stand_in.online(endpoint)
        project.run("sample", "--configfile", RECIPE)
    assert not {"all.parquet", "xml.parquet", "ticks.parquet"} & set(downloads)

    table = pd.read_csv(project.results / "data.csv")
    assert sorted(table["source"]) == sorted(spec[:-2] for spec in yaml.safe_load(RECIPE.read_text())["dataset"])
    assert set(table["tokens"]) == {8 * 16 * 2048} and not table["rows_skipped"].any()
    marks = {"evol": "[user]Sift", "xlam": '[call sift]{"n": ', "tool": '[call bash]{"command": "ls"}</s>[tool]tool '}
    marks |= {f"Thoughts-{subject}": f"[thought]{subject} " for subject in subjects[1:]}
    for name, mark in marks.items():
        (path,) = project.results.glob(f"tokens/*{name}*")
        assert mark in tiny.tokenizer().decode(load_file(path)["input_ids"][:16].flatten())
    assert '[call bash]{"command": "ls"}' in (project.results / "data.md").read_text()


def chat(number):
    turns = [("user", f"Tell of {number}"), ("assistant", "chaff " * 50)]
    return {
        "prompt": turns[0][1],
        "prompt_id": f"{number:064x}",
        "messages": [{"content": c, "role": r} for r, c in turns],
    }


def aya(number):
    about = {"language": "Dutch", "language_code": "nld", "annotation_type": "re-annotations", "user_id": "a" * 64}
    return {"inputs": f"Zeef {number}", "targets": "graan " * 50} | about


def page(number):
    return {"text": f"Page {number} " + "straw " * 50, "id": f"<urn:uuid:{number}>", "language": "en", "score": 2.5}


@pytest.mark.slow
def test_the_general_mix_is_sampled_from_datasets_of_the_published_shapes(tmp_path, checkpoint):
    def files(name, row, count=200):
        return {f"{name}.parquet": list(map(row, range(count)))}

    repositories = {
        "HuggingFaceH4/ultrachat_200k": {"default": {name: files(name, chat) for name in ("train_sft", "test_sft")}},
        "CohereLabs/aya_dataset": {
            "default": {name: files(name, aya) for name in ("train", "test")},
            "demographics": {"train": {"people.parquet": [{"user_id": "a"}]}},
        },
        "HuggingFaceFW/fineweb-edu": {name: {"train": files(name, page)} for name in ("default", "sample-10BT")},
        "theblackcat102/evol-codealpaca-v1": {"default": {"train": {"train.jsonl": list(map(evol, range(200)))}}},
        "open-r1/Mixture-of-Thoughts": {
            name: {"train": files(name, lambda n, name=name: thoughts(name, n), 60)} for name in ("math", "science")
        },
        "SWE-bench/SWE-smith-trajectories": {
            "default": {name: files(name, lambda n: trajectory("ok", n), 40) for name in ("tool", "xml")}
        },
    }
    served = {name: publish(tmp_path / name.split("/")[0], subsets) for name, subsets in repositories.items()}
    model = tiny.copy(checkpoint("qwen3"), tmp_path / "model")
    tiny.tokenizer(TEMPLATES["dict"]).save_pretrained(model)
    project = Project(tmp_path, model)
    del project.config["dataset"]
    with hub_stand_in.serve(served) as (endpoint, _):
        project.environment |= hub_stand_in.online(endpoint)
        assert "calibration uses a general mix" in project.run("sample", fidelity="false")
    table = pd.read_csv(project.results / "data.csv")
    assert (len(table), table["tokens"].sum(), table["rows_skipped"].sum()) == (7, 512 * 64, 0)
    (tokens,) = project.results.glob("tokens/*aya*")
    assert "[assistant]graan" in tiny.tokenizer().decode(load_file(tokens)["input_ids"][0])


def numbered(shard):
    noise = random.Random(shard)
    return [{"text": f"{shard} {number} {noise.randbytes(200).hex()}"} for number in range(2000)]


CELLS = [{"prompt": "007", "completion": "NA"}, {"prompt": "1.50", "completion": "null"}]


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    """Return, by spec, the pool's rows or the refusal. The Hub's address is read at import, so this takes a process."""
    root = tmp_path_factory.mktemp("hub")
    repositories = {
        "org/a": {
            "en": {"train": {f"{shard}.parquet": numbered(shard) for shard in range(4)}},
            "fr": {"train": {"fr.parquet": numbered(9)}},
        },
        "org/b": {"default": {split: {f"{split}.jsonl": [{"text": split}]} for split in ("dev", "test")}},
        "org/c": {"default": {"test": {f"{shard}.json.gz": numbered(shard)[:99] for shard in range(40)}}},
        "org/d": {"default": {"train": {"one.jsonl": numbered(0)}}},
        "org/f": {"default": {"train": {"one.json.zst": [{"text": "a" * 10**5}] * 600}}},
        "org/e": {"default": {"train": {"one.csv": CELLS}}},
    }
    served = {name: publish(root / name[-1], subsets) for name, subsets in repositories.items()} | {
        "org/gated": root / "b"
    }
    specs = [
        "org/a@v1[en]",
        "org/a[fr]",
        "org/c",
        "org/d",
        "org/e",
        "org/f",
        "org/a[zip]",
        "org/a",
        "org/b",
        "org/gated(dev)",
        "org/b@v2",
    ]
    code = f"""
import json
from winnow.engine.garbage_collector import collect_rarely
collect_rarely()
from winnow.data.sources.hub_rows import HubSplit, pooled_lines
from winnow.data.sources.spec import parse_spec
from winnow.errors import WinnowError
from winnow.data.sources import hub

def outcome(spec):
    try:
        commit = hub.dataset_commit(spec.repository, spec.revision)
        with hub.explaining_dataset(spec):
            split = HubSplit.find(spec, commit)
            if split.size_up_to(10**5) is not None:
                return list(map(json.loads, split.all_lines()))
            assert split.size_up_to(10**7) is not None
            most_bytes = 2 * 10**5 if spec.subset == "fr" else 10**7
            return [
                [json.loads(line)["text"].split()[:2] for line in pooled_lines(split.pool(seed, most_bytes), 4, 16)]
                for seed in range(1 if spec.name == "org/c" else 2)
            ]
    except WinnowError as error:
        return str(error)

print(json.dumps({{label: outcome(*parse_spec(label + ":1")) for label in {specs}}}))
"""
    with hub_stand_in.serve(served, gated=["org/gated"]) as (endpoint, downloads):
        environment = os.environ | hub_stand_in.online(endpoint) | {"HF_HOME": str(root / "cache")}
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"downloads": downloads}


def test_a_large_source_is_sampled_across_its_shards_and_row_groups(fetched):
    pool = fetched["org/a@v1[en]"][0]
    assert 40 < statistics.mean(int(number) % 100 for _, number in pool) < 60  # not the start of each group
    assert len({shard for shard, _ in pool}) == 4 and max(int(number) for _, number in pool) > 1500
    assert len({(shard, int(number) // 100) for shard, number in pool}) == 32 and len(pool) < 500
    assert len({shard for shard, _ in fetched["org/c"][0]}) == 32
    assert sum(name.endswith(".gz") for name in fetched["downloads"]) <= 33  # `datasets` reads the first for its schema


def test_no_more_row_groups_are_read_than_the_limit_allows(fetched):
    assert [len({int(number) // 100 for _, number in pool}) for pool in fetched["org/a[fr]"]] == [4, 4]


def test_one_large_file_is_sampled_all_over_by_the_seed(fetched):
    first, second = ([int(number) for _, number in pool] for pool in fetched["org/d"])
    assert len(first) == len(set(first)) < 200 and {number // 200 for number in first} == set(range(10))
    assert len(set(first) & set(second)) < len(first) / 2


def test_a_hub_tables_cells_stay_text(fetched):
    assert fetched["org/e"] == CELLS


@pytest.mark.parametrize(
    ("spec", "remedy"),
    [
        ("org/a[zip]", "has no subset 'zip'. Name one in square brackets: en, fr."),
        ("org/a", "has several subsets. Name one in square brackets: en, fr."),
        ("org/b", "has no split 'train'. Name one in round brackets: dev, test."),
        ("org/gated(dev)", "datasets/org/gated and run `hf auth login`"),
        ("org/b@v2", "@revision"),
        ("org/f", "expands past the limit of 1,000 times its size"),
    ],
)
def test_a_refusal_gives_the_choices_or_the_remedy(fetched, spec, remedy):
    assert remedy in fetched[spec]
