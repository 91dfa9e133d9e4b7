"""Keys from files and from the command line mean what was typed, under `winnow` and under plain `snakemake`."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake.cli import get_argument_parser, parse_config
from snakemake.settings.types import ConfigSettings

from winnow.bundled import workflow_folder
from winnow.cli import dispatch as cli
from winnow.cli import init
from winnow.errors import WinnowError
from winnow.evaluate.harness.files import harness_digests
from winnow.run.config.configure import configure
from winnow.run.config.files import read_config_file
from winnow.run.config.settings import load_settings
from winnow.run.resolve.models import context_length
from winnow.run.resolve.resolver import resolve
from winnow.store.files import read_record
from winnow.store.pins import Pins

import tiny
from paths import ROOT
from project import WINNOW, Project
from real_configs import FOLDER

QUICK_START = ("python-stdlib:4,self-generated:4", "python-stdlib:2,self-generated:2", 512)
PARSER = get_argument_parser()
NOT_NUMBERS = ["1.10", "2026_12", "0123456", "1234e56", "0x1F", "1:30", "2026-12-29", "no", "True", "nan", ".inf"]


def configured(given, is_main_process=True):
    config = dict(given.overwrite_config)
    workflow = SimpleNamespace(
        config_settings=given,
        is_main_process=is_main_process,
        modifier=SimpleNamespace(skip_configfile=False),
        configfiles=[],
    )
    configure(config, workflow, [workflow_folder() / "config/config.yaml", Path("winnow.yaml")])
    return config


def as_snakemake_reads(arguments):
    options = PARSER.parse_args(arguments)
    return ConfigSettings(parse_config(options.config), options.configfile, options.config)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Return a function that gives the settings of a command line, after Snakemake has parsed it."""
    monkeypatch.chdir(tmp_path)

    def read(*arguments, **files):
        for name, text in files.items():
            Path(f"{name}.yaml").write_text(text)
        monkeypatch.setattr(sys, "argv", ["snakemake", *arguments])
        return load_settings(configured(as_snakemake_reads(arguments)))

    return read


@pytest.mark.parametrize("text", NOT_NUMBERS)
def test_a_name_that_looks_like_another_type_is_kept(settings, text):
    keys = ("model", "revision", "results", "compare", "chat_template")
    lines = "".join(f"{key}: {text}\n" for key in keys) + f"columns: {{text: '{text}'}}\n"
    for found in (
        settings("--config", *(f"{key}={text}" for key in keys), f"columns=text: {text}"),
        settings("--configfile", "a.yaml", a=lines),
        settings(winnow=lines.replace("'", "")),
    ):
        assert (found.model, found.revision, found.results, found.chat_template) == (text,) * 4
        assert found.compare == ([] if text == "no" else [text]) and found.columns == {"*": {"text": text.lower()}}


@pytest.mark.parametrize("text", ["run #2", "[old]", "a: b", "&x", "- a", "it's", "*", "5'"])
def test_a_path_on_the_command_line_is_not_yaml(settings, text):
    assert settings("--config", f"results={text}").results == text


def test_other_values_on_the_command_line_keep_their_forms(settings):
    found = settings(
        *("--config", "dataset=[ab] #1.csv:8", "heldout=[a:1, b: 2]", "ratio=[0.25, .5]", "packing=False"),
        *("lm_eval_tasks=gsm8k", "lm_eval_shots=0", "lm_eval_generation=until: ['.', no]", "model='1.10'"),
        *("""server_command=s {checkpoint} {port} '{"a": 1}'""", "decontaminate=", "limit=null"),
    )
    assert (found.dataset, found.heldout, found.ratio) == ("[ab] #1.csv:8", "a:1,b:2", [0.25, 0.5])
    assert (found.packing, found.model, found.decontaminate, found.limit) == (False, "1.10", None, None)
    assert (found.lm_eval_shots, found.lm_eval_generation["*"].until) == ({"*": 0}, [".", "no"])
    assert found.server_command.endswith("""'{"a": 1}'""")


def test_every_config_and_configfile_counts_in_order(settings, capsys):
    found = settings(
        *("--configfile", "a.yaml", "--config", "ratio=0.5", "seed=1", "--configfile", "b.yaml"),
        *("-C", "seed=2", "--config=lm_eval_shots={piqa: 1}"),
        winnow="seq_len: 0100\nlimit: 1\nprobe_tokens: 99\n",
        a="limit: 2\nmultiple_of: 2\nratio: 0.1\ndataset: {a: 1}\nlm_eval_shots: {gsm8k: 8}\n",
        b='{\n\t"multiple_of": 4, "dataset": {"b": 2}, "lm_eval_tasks": ["piqa", "gsm8k"], "results": 1.10}',
    )
    assert (found.seq_len, found.probe_tokens, found.limit, found.multiple_of) == (100, 99, 2, 4)
    assert (found.ratio, found.seed, found.dataset, found.results) == ([0.5], 2, "b:2", "1.10")
    assert found.lm_eval_shots == {"gsm8k": 8, "piqa": 1}
    assert capsys.readouterr().err == "Warning: --config sets `seed` twice, and seed=2 replaces seed=1.\n"


def test_a_clusters_job_finds_the_results_folder(settings, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["snakemake", "--config", "results=2026_12", "--config", "seed=1"])
    configured(given := as_snakemake_reads(sys.argv[1:]))
    assert configured(as_snakemake_reads(["--config", *given.config_args]), False)["results"] == "2026_12"


def test_snakemakes_api_anchors_and_templates_still_give_keys(settings):
    assert load_settings(configured(ConfigSettings({"results": "2026_12", "limit": None}))).results == "2026_12"
    assert settings(winnow="__use_yte__: true\nseed: ?2 + 3\n").seed == 5
    text = "lm_eval_tasks: [a, b]\nlm_eval_generation:\n  a: &a {max_gen_toks: 1, top_p: 1}\n  b: {<<: *a, top_p: .5}"
    generation = settings(winnow=text).lm_eval_generation["b"]
    assert (generation.max_gen_toks, generation.top_p) == (1, 0.5)
    assert settings(winnow="# nothing yet\n").seed == 42


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ratio: 0.25\nseed: 1\n'ratio': 0.5\n", "`ratio` is set twice, on lines 1 and 3"),
        ("columns:\n  text: a\n  text: b\n", "`text` is set twice, on lines 2 and 3"),
        ('{"ratio": 0.25, "ratio": 0.5}', "`ratio` is set twice"),
        ("seed: 1\ncolumns:\n\ttext: a\n", "line 3 is not valid YAML"),
        ("ratio=0.25\n", "holds no keys"),
        ("seed: 1\n" * 200_000, "the limit is 1,000,000"),
    ],
    ids=["repeated", "nested", "json", "tab", "equals", "large"],
)
def test_a_faulty_file_is_named_with_the_cause(settings, text, cause):
    with pytest.raises(WinnowError, match=f"^winnow.yaml.*{cause}"):
        settings(winnow=text)


def test_a_mapping_on_the_command_line_may_not_repeat_a_name(settings):
    with pytest.raises(WinnowError, match="`a` is set twice"):
        settings("--config", "source_weights={a: 1, a: 2}")


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1), ("utf-16-be", 1)])
def test_yaml_in_another_encoding_is_named_as_that(settings, tmp_path, monkeypatch, encoding, line):
    (tmp_path / "tasks").mkdir()
    for name in ("winnow.yaml", "tasks/config.yaml"):
        Path(name).write_text("seed: 1\nresults: café\n", encoding=encoding)
    cause = rf"\.yaml is not UTF-8 text \(line {line}\).*UTF-16 or Windows-1252"
    with pytest.raises(WinnowError, match=cause):
        settings()
    with pytest.raises(WinnowError, match=cause):
        harness_digests(["piqa"], "tasks", Path("results"), Pins(tmp_path))
    for arguments in (["--configfile", "tasks/config.yaml"], ["--profile", "tasks"]):
        monkeypatch.setattr(sys, "argv", ["winnow", *arguments])
        with pytest.raises(SystemExit, match=cause):
            cli.main()


def test_a_file_as_windows_saves_utf8_gives_the_same_keys(tmp_path):
    (tmp_path / "a.yaml").write_bytes(b"\xef\xbb\xbfresults: caf\xc3\xa9\r\nratio:\r\n  - 0.5")
    assert read_config_file(tmp_path / "a.yaml") == {"results": "café", "ratio": ["0.5"]}


@pytest.mark.parametrize("command", ["winnow", tiny.slow("snakemake")])
def test_a_real_run_gets_its_keys_as_typed(tmp_path, checkpoint, command):
    project = Project(tmp_path, tiny.copy(checkpoint("granite"), tmp_path / "1.10").name)
    project.pipeline(results=tmp_path / "2026_12")  # derives the layout here, which is quicker
    (tmp_path / "a.yaml").write_text("model: 1.10\nbenchmarks: []\ndecontaminate: []\n")
    (tmp_path / "b.yaml").write_text("dataset: a.jsonl:2\n")
    plain = [sys.executable, "-m", "snakemake", "--snakefile", workflow_folder() / "Snakefile"]
    arguments = "inspect --configfile a.yaml --configfile b.yaml --config results=2026_12 --config ratio=0.5"
    words = [*([WINNOW] if command == "winnow" else plain), *arguments.split()]
    done = subprocess.run(words, cwd=tmp_path, env=project.environment, capture_output=True, text=True)
    assert done.returncode == 0 and "keeps 4 experts" in done.stdout, done.stderr
    (run,) = tmp_path.glob(f"2026_12/runs/{'?' * 12}.json")
    assert read_record(run)["model"]["name"] == "1.10" and not (tmp_path / "202612").exists()


def test_seq_len_may_fill_the_models_context_and_no_more(tmp_path, checkpoint):
    project = Project(tmp_path, tiny.copy(checkpoint("granite"), tmp_path / "model"))
    tiny.edit_json(tmp_path / "model/config.json", max_position_embeddings=64)
    assert project.pipeline(seq_len=64).settings.seq_len == 64
    with pytest.raises(WinnowError, match=r"seq_len=65: .* a context of 64 tokens.*Set seq_len=64 or less"):
        project.pipeline(seq_len=65)


def test_rope_scaling_that_was_added_by_hand_extends_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}  # as Qwen3's card says
    assert context_length({"max_position_embeddings": 40960, "rope_scaling": yarn}) == 131072
    assert context_length({"max_position_embeddings": 40960, "rope_scaling": yarn | {"rope_type": "llama3"}}) == 40960
    assert context_length({"text_config": {"max_position_embeddings": 99}}) == 99


@pytest.mark.skipif(not FOLDER.is_dir(), reason="set WINNOW_MODEL_CONFIGS to a folder with published configs")
def test_a_published_config_has_the_context_that_it_states():
    configs = [json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))]
    stated = [config.get("text_config", config)["max_position_embeddings"] for config in configs]
    assert stated and list(map(context_length, configs)) == stated


def data(found):
    return found.dataset, found.heldout, found.seq_len


def make_run(arguments=""):
    """Return the arguments that `make run` gives to Snakemake."""
    command = ["make", "--dry-run", "--old-file=.venv/.installed", "--no-print-directory", "run", f"ARGS={arguments}"]
    words = shlex.split(subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout)
    return [str(ROOT / word) if word.startswith("config/") else word for word in words[1:]]


def test_the_quick_start_is_the_same_however_it_is_run_and_make_adds_reap(settings, capsys):
    plain = settings("--config", "ratio=0.25")
    assert (data(plain), plain.method) == (QUICK_START, ["reconstruct+refit"])
    assert "This is the quick start, with dataset=python-stdlib:4" in capsys.readouterr().err
    made = settings(*make_run("--config benchmarks=smoke"))
    assert (data(made), made.method) == (QUICK_START, ["reap", "reconstruct+refit"])
    assert settings(*make_run("--config method=razor")).method == ["razor"]
    assert settings("--config", "seq_len=64").seq_len == 64
    init.main([])
    assert settings() == settings("--config", "dataset=auto") and data(settings()) == QUICK_START


def test_a_users_model_or_data_gets_nothing_of_the_quick_start(settings, capsys):
    assert data(settings(*make_run("--config dataset=mine.jsonl:9"))) == ("mine.jsonl:9", None, 2048)
    assert not capsys.readouterr().err
    found = [settings("--config", "model=mine"), settings(*make_run("--config model=mine dataset=null"))]
    init.main([])
    Path("winnow.yaml").write_text(Path("winnow.yaml").read_text().replace("model: ibm-granite/", "model: mine/"))
    (dataset, heldout, seq_len), *others = set(map(data, [*found, settings()]))
    assert not others and (heldout, seq_len) == (None, 2048) and "python-stdlib" not in dataset
    assert sum(int(source.rpartition(":")[2]) for source in dataset.split(",")) == 512
    assert capsys.readouterr().err.count(f'dataset="{dataset}"') == 3


def test_without_the_hub_the_default_data_is_refused_with_the_remedy(settings, checkpoint):
    with pytest.raises(WinnowError, match=r"general mix .* dataset=my-chats.jsonl:256.* dataset=self-generated:256"):
        resolve(settings("--config", f"model={checkpoint('granite')}"))


def test_a_server_command_that_is_set_twice_is_shown_without_its_key(settings, capsys):
    settings("--config", *(f"server_command=s {{checkpoint}} {{port}} --api-key hunter{n}" for n in (1, 2)))
    assert "twice" in (printed := capsys.readouterr().err) and "hunter" not in printed
