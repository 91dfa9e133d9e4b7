import re
import runpy
import subprocess
import sys
from dataclasses import fields

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from winnow.data.sources.spec import SourceSpec, parse_spec
from winnow.errors import WinnowError
from winnow.evaluate.code.benchmarks import GenerationOptions
from winnow.run.config.settings import LIMITS, Settings, load_settings

from paths import ROOT

BASE = {"model": "m", "dataset": "d:1"}


def test_command_line_strings_are_coerced():
    given = {"ratio": ["0.5", "0.50", "0.25"], "packing": "false", "limit": "null", "dataset": {"a/b": "128"}}
    settings = load_settings(BASE | given | {"benchmarks": "smoke", "decontaminate": [], "revision": 7})
    assert (settings.ratio, settings.packing, settings.limit) == ([0.5, 0.25], False, None)
    assert (settings.dataset, settings.revision) == ("a/b:128", "7")
    assert (settings.benchmarks, settings.decontaminate) == (["smoke"], [])


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("ratio", 25, "write 0.25"),
        ("ratio", 0, "above 0 and below 1"),
        ("ratio", "nan", "finite"),
        ("ratio", [], "at least 1"),
        ("raito", 0.25, "Did you mean `ratio`"),
        ("method", "raep", "Did you mean `reap`"),
        ("dataset", "a/b", "name[subset](split):N"),
        ("dataset", "a:1,a:2", "sum of the counts"),
        ("benchmarks", "gsm8k", "'humaneval', 'mbpp' or 'smoke'"),
        ("results", "out{1}", "without them"),
        ("columns", {"question": "q"}, "no part of a row"),
        ("columns", {"text": "a", "prompt": "b"}, "name either"),
        ("columns", {"prompt": "b"}, "and its `response`"),
        ("columns", "prompt", "{name: value"),
        ("source_weights", {"d": -1}, "greater than or equal to 0"),
        ("source_weights", {"d": 0}, "leaves no source"),
        ("source_weights", {"e": 1}, "Name one of: d"),
        ("seq_len", 0, "greater than or equal to 2"),
        ("limit", True, "a whole number"),
        ("limit", "1.000", "separator for thousands"),
        ("seq_len", "1.5e0", "valid integer"),
        ("fit_gb", "11 apples", "with a unit such as"),
        ("fit_gb", "30B", "with a unit such as"),
        ("fit_gb", "0GB", "greater than 0"),
        ("fit_gb", "1,5GB", "for one size write 1.5GB"),
        ("tolerance", "100%", "from 0 to below 1"),
        ("fit_gb", "Auto", "has no `auto`"),
        ("lm_eval_tasks", "auto", "has no `auto`"),
        ("source_weights", "d=1,d=2", "twice"),
    ],
)
def test_a_bad_value_is_named_with_its_remedy(key, value, remedy):
    with pytest.raises(WinnowError) as error:
        load_settings(BASE | {key: value})
    assert str(error.value).startswith(f"{key}={value}: ")
    assert remedy in str(error.value)


@pytest.mark.parametrize("key", ["benchmarks", "decontaminate"])
def test_auto_has_no_letter_case_and_only_a_plain_no_turns_a_list_off(key):
    def read(*values):
        return [getattr(load_settings(BASE | {key: value}), key) for value in values]

    assert read("auto", "Auto", " AUTO ", "", " ", None, "null", "~") == [None] * 8
    assert read([], "none", "None", False, "false", "Off") == [[]] * 6
    assert read("HumanEval, MBPP") == [["humaneval", "mbpp"]]


def test_a_count_may_be_written_in_any_exact_way():
    texts = ("1000000", "1e6", "1.0E+6", "1_000_000", "0xF4240", "01000000", "1000000.0")
    assert {load_settings(BASE | {"refit_tokens": text}).refit_tokens for text in texts} == {10**6}


@pytest.mark.parametrize("key", [key for key in Settings.model_fields if key.endswith("_gb")])
def test_a_size_may_have_a_unit(key):
    sizes = {"11GB": 11, " 11 gb": 11, "11G": 11, "1.1e1": 11, "500MB": 0.5, ".5 TB": 500, "90kB": 0.00009}
    sizes |= {"8GiB": 8.589934592, "8Gi": 8.589934592, "24576 MiB": 25.769803776}
    base = BASE | ({"runtime": "llama.cpp"} if key == "ram_gb" else {})
    assert {text: load_settings(base | {key: text}).model_dump()[key] for text in sizes} == sizes


def test_a_share_may_be_a_percentage():
    found = load_settings(BASE | {"tolerance": "5%", "ratio": "12.5%, 29 %,0.29", "top_p": "95%"})
    assert (found.tolerance, found.ratio, found.top_p) == (0.05, [0.125, 0.29], 0.95)


@pytest.mark.parametrize("key", LIMITS)
def test_a_size_is_accepted_up_to_its_limit(key):
    usable = BASE | {"temperature": 1, "lm_eval_tasks": "piqa"}
    assert load_settings(usable | {key: LIMITS[key]}).model_fields_set >= {key}
    with pytest.raises(WinnowError, match=f"{key}={LIMITS[key] + 1}: the limit is {LIMITS[key]:,}"):
        load_settings(usable | {key: LIMITS[key] + 1})


@pytest.mark.parametrize(
    "config",
    [
        {"dataset": "d:20000000", "seq_len": 2},
        {"heldout": "d:1000", "batch_size": 5000},
        {"off_calibration": "e:9000000"},
    ],
)
def test_a_source_has_a_limit_on_its_sequences_and_tokens(config):
    with pytest.raises(WinnowError, match=f"^{next(iter(config))}=.*the limit for a source is 10,000,000 sequences"):
        load_settings(BASE | config)


@pytest.mark.parametrize(("key", "value"), [("dataset", "d:1"), ("refit_tokens", 4000)])
def test_a_refit_needs_a_sequence_to_check_on(key, value):
    with pytest.raises(WinnowError, match=rf"{key}={value}: \+refit needs two sequences"):
        load_settings(BASE | {"dataset": "d:2", "method": "reap+refit", key: value})


def test_the_config_file_shows_every_key_with_its_default():
    text = (ROOT / "config/config.yaml").read_text()
    shown = yaml.safe_load(re.sub(r"^# (\w+: \S+)$", r"\1", text, flags=re.MULTILINE))
    assert set(shown) == set(Settings.model_fields)
    assert shown["dataset"] == "auto"
    data = {"dataset": "d:2"}
    assert load_settings(shown | data) == load_settings(yaml.safe_load(text) | data)


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"samples": 5}, "samples=5.*temperature=0.8"),
        ({"prefill": "true", "thinking": "true"}, "Unset one"),
        ({"prefill": "true", "server_command": "s {checkpoint} {port}"}, "Unset one"),
        ({"server_command": "vllm serve {checkpoint}"}, "must hold {checkpoint} and {port}"),
        ({"server_command": "s {checkpoint} {port} {gpu}"}, "may hold {gpus}"),
        ({"server_command": "s '{checkpoint} {port}"}, "No closing quotation"),
        ({"top_p": 95}, "top_p=95"),
    ],
)
def test_generation_settings_that_cannot_work_are_refused(config, remedy):
    with pytest.raises(WinnowError, match=remedy):
        load_settings({"model": "m", "dataset": "d:1"} | config)


@pytest.mark.parametrize("command", ["s {port} --api-key hunter2", "s '{checkpoint} {port} --api-key hunter2"])
def test_a_refused_server_command_is_shown_without_its_key(command):
    with pytest.raises(WinnowError, match=r"^server_command=") as error:
        load_settings(BASE | {"server_command": command})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_every_recipe_is_valid(recipe):
    given = yaml.safe_load(recipe.read_text())
    assert load_settings({"model": "m", "dataset": "d:2"} | given).model_fields_set >= given.keys()


def test_the_quick_start_scores_benchmarks_as_the_defaults_do():
    quick_start = yaml.safe_load((ROOT / "config/quick-start.yaml").read_text())
    scoring = {"benchmarks", "limit", *(option.name for option in fields(GenerationOptions))}
    assert not scoring & quick_start.keys()


def test_the_configuration_page_is_up_to_date():
    docs = ROOT / "docs"
    assert runpy.run_path(str(docs / "make_configuration.py"))["page"]() == (docs / "configuration.md").read_text()


def test_the_whole_spec_grammar():
    assert parse_spec("a/b:1, a/b[code]:2,a/b(tool):3,a/b[en](validation):4,my data (1).jsonl:5") == [
        SourceSpec("a/b", None, None, 1),
        SourceSpec("a/b", "code", None, 2),
        SourceSpec("a/b", None, "tool", 3),
        SourceSpec("a/b", "en", "validation", 4),
        SourceSpec("my data (1).jsonl", None, None, 5),
    ]


@pytest.mark.parametrize("spec", ["", "a", "a:", ":3", "a:0", "a:-1", "a:1.5", "a[b:1", "a[]:1", "a(x)[y]:1", "a:1,"])
def test_a_malformed_spec_names_the_source_at_fault(spec):
    with pytest.raises(ValueError, match=r"source \d, '"):
        parse_spec(spec)


words = st.text("ab/._-1@*é:", min_size=1, max_size=6)
names = st.lists(words | st.just(" (1) ") | st.just("[0-9]"), max_size=2).map(lambda parts: "a" + "".join(parts) + "z")
sources = st.builds(SourceSpec, names, st.none() | words, st.none() | words, st.integers(1, 10**6))
specs = st.lists(sources, min_size=1, max_size=4, unique_by=lambda source: source.label)


@given(specs)
def test_a_spec_survives_printing(spec):
    assert parse_spec(",".join(map(str, spec))) == spec


@given(specs, st.text("a[]():, 01\n", max_size=9) | st.text(max_size=9))
def test_any_other_string_gets_an_error_that_points_at_the_place(start, rest):
    good = ",".join(map(str, start))
    text = f"{good},{rest}"
    try:
        parsed = parse_spec(text)
    except ValueError as error:
        number, entry, place = re.match(r"source (\d+), '(.*)', at character (\d+), ", str(error), re.DOTALL).groups()
        assert int(place) > len(good) and text[: int(place) - 1].count(",") == int(number) - 1
        assert text[int(place) - 1 :].partition(",")[0].strip() == entry
    else:
        assert len(parsed) == text.count(",") + 1 and parse_spec(",".join(map(str, parsed))) == parsed


@pytest.mark.parametrize(
    ("imported", "barred"),
    [
        ("winnow.run.workflow.lifecycle, winnow.cli.dispatch", {"torch", "transformers", "datasets", "pandas"}),
        (
            "winnow.prune.observe.observer, winnow.prune.methods.planner, "
            "winnow.prune.checkpoint.write, winnow.evaluate.code.answers",
            {"snakemake", "datasets", "evalplus"},
        ),
    ],
)
def test_heavy_libraries_are_imported_only_where_they_are_needed(imported, barred):
    code = f"import gc; gc.disable(); import sys, {imported}; print(*sys.modules); gc.freeze()"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not barred & set(loaded.split())


@pytest.mark.parametrize(
    ("program", "added"),
    [
        ("vllm serve", " --generation-config vllm"),
        ("python -m vllm.entrypoints.openai.api_server --model", " --generation-config vllm"),
        ("vllm serve --generation_config=auto", ""),
        ("bin/llama-server --top-k 20 -m", " --top-p 1 --min-p 0 --repeat-penalty 1"),
        ("transformers serve", ""),
    ],
)
def test_a_server_applies_no_sampling_settings_of_the_checkpoints_unless_asked(program, added):
    command = f"{program} {{checkpoint}} --port {{port}}"
    for typed in (command, command + added):
        settings = load_settings({"model": "m", "dataset": "d:2", "server_command": typed})
        assert settings.server_command == command + added
