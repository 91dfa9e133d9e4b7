"""Which chat template a model gets, and that the one which is scored is the one which is written."""

import json
import os
from pathlib import Path

import huggingface_hub
import pytest
from gguf import GGUFReader, SpecialVocab
from transformers import AutoTokenizer

from winnow import api
from winnow.data.chat.render import load_tokenizer
from winnow.data.chat.template_files import with_template
from winnow.data.tokens import Tokens
from winnow.errors import WinnowError
from winnow.evaluate.servers import client
from winnow.run.resolve.templates import choose_template
from winnow.store.files import read_record, read_records
from winnow.store.pins import Pins

import gguf_models
import hub_stand_in
import server_stand_in
import tiny
from gguf_models import needs_llama_cpp
from paths import ROOT
from project import Project

FOLDER = Path(os.environ.get("WINNOW_CHAT_TEMPLATES", ROOT.parent / "shared/data/templates"))
OTHER = "{% for m in messages %}«{{ m.role }}»{{ m.content }}\n{% endfor %}{{ '«assistant»' if add_generation_prompt }}"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4168\n"


@pytest.fixture
def project(tmp_path, checkpoint):
    (tmp_path / "other.jinja").write_text(OTHER)
    return Project(tmp_path, tiny.copy(checkpoint("granite"), tmp_path / "model"))


def texts(pipeline, stage="sample_calibration"):
    (job,) = pipeline.jobs(stage)
    return "".join(tiny.tokenizer().batch_decode(Tokens.load(job.path).input_ids))


def templates_read_from(folder):
    """Return the template that transformers finds, and the one that llama.cpp's converter does."""
    return AutoTokenizer.from_pretrained(folder).chat_template, SpecialVocab(folder).chat_template


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_key_gives_what_a_model_with_that_template_gives(project):
    model = project.config["model"]
    tiny.edit_json(model / "tokenizer_config.json", chat_template=tiny.TEMPLATE)
    (tiny.copy(model, project.folder / "edited") / "chat_template.jinja").write_text(OTHER)
    project.config |= {"benchmarks": "smoke", "limit": 2, "max_new_tokens": 4}
    before, outputs = files(model), []
    for config in ({"chat_template": "other.jinja"}, {"model": "edited"}):
        for stage in ("sample_heldout", "generate"):
            project.make(stage, **config)
        pipeline = project.pipeline(**config)
        answers = [read_records(job.path) for job in pipeline.jobs("generate")]
        outputs.append((texts(pipeline), texts(pipeline, "sample_heldout"), answers))
    assert outputs[0] == outputs[1] and "«user»" in outputs[0][1] and "[user]" not in outputs[0][0]
    (written,) = project.results.glob("checkpoints/model-*")
    assert templates_read_from(written) == (OTHER, OTHER) and files(model) == before
    assert read_record(written / "winnow.json")["settings"]["chat_template"] == "other.jinja"


def test_the_files_content_decides_the_keys_and_its_name_and_form_do_not(project):
    def paths(**config):
        return set(project.pipeline(benchmarks="smoke", **config).stored_results())

    (project.folder / "windows.txt").write_bytes(b"\xef\xbb\xbf" + OTHER.replace("\n", "\r\n").encode())
    (project.folder / "other.json").write_text(json.dumps({"chat_template": OTHER}))
    usual, replaced = paths(), paths(chat_template="other.jinja")
    assert usual == paths(chat_template="Auto") and usual.isdisjoint(replaced)
    assert replaced == paths(chat_template="windows.txt") == paths(chat_template="other.json")
    (project.folder / "other.jinja").write_text(OTHER + "!")
    assert replaced.isdisjoint(paths(chat_template="other.jinja"))


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_tokenizers_overlook_is_used_and_shipped(project, name):
    model = project.config["model"]
    (model / "chat_template.jinja").unlink()
    (model / name).write_text(json.dumps({"chat_template": OTHER}))
    project.make("write_checkpoint")
    (written,) = project.results.glob("checkpoints/*")
    assert "«user»" in texts(pipeline := project.pipeline()) and not pipeline.run.notices
    assert load_tokenizer(model, False).chat_template == OTHER and templates_read_from(written) == (OTHER, OTHER)
    assert (written / name).read_bytes() == (model / name).read_bytes()


def test_a_model_without_a_template_is_a_base_model_with_a_notice(project):
    (tiny.copy(project.config["model"], project.folder / "bare") / "chat_template.jinja").unlink()
    drawn = []
    for config, notices in (({"model": "bare"}, 1), ({"chat_template": "None"}, 0)):
        project.make("write_checkpoint", **config)
        pipeline = project.pipeline(**config)
        assert ["treated as a base model" in notice for notice in pipeline.run.notices] == [True] * notices
        assert templates_read_from(pipeline.jobs("write_checkpoint")[0].location) == (None, None)
        drawn.append(texts(pipeline))
    assert drawn[0] == drawn[1] and "[user]" not in drawn[0]
    (notice,) = project.pipeline(compare="bare", chat_template="other.jinja").run.notices
    assert notice.startswith("compare=bare has no chat template")


def test_a_chat_model_that_has_a_script_for_a_template_needs_the_key(project):
    model = project.config["model"]
    (model / "chat_template.jinja").unlink()
    (model / "encoding").mkdir()
    (model / "encoding/encoding_dsv32.py").touch()
    with pytest.raises(WinnowError, match=r"builds its prompts with encoding/encoding_dsv32\.py.*Set chat_template"):
        project.pipeline()
    assert project.pipeline(chat_template="other.jinja").run.model.chat_template == OTHER
    assert project.pipeline(model=model.rename(model.with_name("V3.2-Base"))).run.model.lacks_template


@pytest.mark.parametrize("is_the_models", [False, True])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER.encode(), "is a git-lfs pointer"),
        (OTHER.encode("cp1252"), "is not UTF-8"),
        (b"Entry not found", "ignores the content of the user and assistant turns"),
        (b"{% for m in messages %}{{ m.role }}{{ m.value }}{% endfor %}", "ignores the content of the user and"),
        (b"{{ messages[-1].content }}", "ignores the content of the user turns"),
        (b"\n{{ .Prompt }}", r"is not valid Jinja \(line 2"),
        (b"{{ raise_exception('never') }}", r"fails on a question and its answer \(never\)"),
    ],
)
def test_what_is_no_template_is_refused(tmp_path, content, cause, is_the_models):
    tiny.tokenizer().save_pretrained(model := tmp_path / "model")
    (path := (model if is_the_models else tmp_path) / "chat_template.jinja").write_bytes(content)
    with pytest.raises(WinnowError, match=cause):
        choice = choose_template(None if is_the_models else str(path), str(model), None, Pins(tmp_path))
        load_tokenizer(model, False, choice.chat_template)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("empty", "holds no"), ("model", "directory")])
def test_a_file_that_gives_no_template_is_refused_at_the_start(project, name, cause):
    (project.folder / "empty").write_text("\n")
    with pytest.raises(WinnowError, match=f"^chat_template={name}: .*{cause}"):
        project.pipeline(chat_template=name)


@pytest.mark.skipif(not FOLDER.is_dir(), reason="set WINNOW_CHAT_TEMPLATES to a folder with published templates")
def test_published_templates_are_accepted(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    published = [path.read_text() for path in sorted(FOLDER.glob("*.jinja"))]
    assert published and [load_tokenizer(tmp_path, False, text).chat_template for text in published] == published


def test_every_other_template_of_the_model_gives_way(tmp_path):
    tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": "tools"}).save_pretrained(model := tmp_path / "model")
    tiny.edit_json(model / "tokenizer_config.json", chat_template="old")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "older"}))
    before, linked = files(model), with_template(model, OTHER, tmp_path)
    assert templates_read_from(linked) == (OTHER, OTHER) and files(model) == before
    assert json.loads((linked / "chat_template.json").read_text()) == {"chat_template": OTHER}


def test_a_hub_models_overlooked_template_is_found_before_its_weights_and_remembered(tmp_path, monkeypatch):
    tiny.tokenizer(None).save_pretrained(served := tmp_path / "served")
    (served / "config.json").write_text("{}")
    (served / "chat_template.json").write_text(json.dumps({"chat_template": OTHER}))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with hub_stand_in.serve({"org/model": served}) as (endpoint, downloads):
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(endpoint=endpoint).model_info)
        assert choose_template(None, "org/model", hub_stand_in.COMMIT, Pins(tmp_path)).chat_template == OTHER
    assert set(downloads) == {"config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.json"}
    for results in (tmp_path, tmp_path / "new"):  # the Hub is gone
        assert choose_template(None, "org/model", hub_stand_in.COMMIT, Pins(results)).chat_template == OTHER


def test_the_api_calibrates_on_the_template_and_writes_it(project):
    model, options = tiny.load(project.config["model"]), {"seq_len": 64, "decontaminate": []}
    seen = api.observe(model, f"{project.folder}/a.jsonl:6", chat_template=f"{project.folder}/other.jinja", **options)
    written = api.write(api.plan(seen), project.folder / "smaller")
    usual = api.observe(model, f"{project.folder}/a.jsonl:6", **options)
    (project.config["model"] / "chat_template.jinja").write_text(OTHER)
    edited = api.observe(model, f"{project.folder}/a.jsonl:6", **options)
    assert seen.routed_tokens == edited.routed_tokens != usual.routed_tokens
    assert templates_read_from(written) == (OTHER, OTHER)
    assert read_record(written / "winnow.json")["settings"]["chat_template"] == "other.jinja"


@pytest.mark.slow
def test_servers_and_lm_eval_get_the_template_for_the_original_too(project, monkeypatch):
    served, serving = [], client.serving

    def watched(options, folder, *others):
        served.append(templates_read_from(folder))
        return serving(options, folder, *others)

    monkeypatch.setattr(client, "serving", watched)
    tiny.write_harness_tasks(project.folder / "tasks")
    project.config |= {"chat_template": "other.jinja", "lm_eval_tasks": "sifting", "lm_eval_folder": "tasks"}
    project.config |= {"lm_eval_chat_template": True, "dtype": "float32"}
    scores = []
    for config in ({}, {"server_command": server_stand_in.command("weights")}):
        project.make("harness", **config)
        paths = [job.side_outputs()[0].path for job in project.pipeline(**config).jobs("harness")]
        scores.append([read_record(path)["scores"]["sifting"]["outcomes"] for path in paths])
    sent = [json.loads(line)["prompt"] for line in (project.folder / "requests.jsonl").read_text().splitlines()]
    prompts = [tiny.tokenizer().decode(ids) for ids in sent if isinstance(ids, list)]
    assert served == [(OTHER, OTHER)] * 2 and scores[0] == scores[1]
    assert prompts and all(prompt.startswith("«user»Row") for prompt in prompts)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8", pytest.param("Q8_0", marks=needs_llama_cpp)])
def test_every_format_is_written_with_the_template(tmp_path, format):
    project = Project(tmp_path, gguf_models.shared("granite"))
    (tmp_path / "other.jinja").write_text(template := OTHER + "{# long #}" * 1000)
    project.config |= {"chat_template": "other.jinja", "format": format, "ratio": "[0,0.25]"}
    project.config |= {"gguf_converter": gguf_models.CONVERTER}
    project.make(stage := "quantise" if format == "fp8" else "quantise_gguf")
    jobs = project.pipeline().jobs(stage)
    assert len(jobs) == 2
    for job in jobs:
        if format == "fp8":
            assert templates_read_from(job.location) == (template, template)
        else:
            (path,) = job.location.glob("*.gguf")
            assert GGUFReader(path).fields["tokenizer.chat_template"].contents() == template
            assert path.stat().st_size <= job.variant.predicted_bytes
