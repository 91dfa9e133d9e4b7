"""The model card, and `winnow export`."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import validate_repo_id

from winnow.cli.export import export, main
from winnow.errors import WinnowError
from winnow.report.public_names import hub_name, public_settings

import tiny
from paths import STORED
from project import Project


@pytest.fixture(scope="module")
def written(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("private")
    model = tiny.copy(checkpoint("granite"), folder / "models--org--Base/snapshots/c0ffee")
    (model / "README.md").write_text("---\nlicense: mit\n---\n")
    tiny.edit_json(model / "config.json", _name_or_path=str(model))
    tiny.write_harness_tasks(folder / "tasks")
    project = Project(folder, model)
    project.config |= {
        "dataset": f"{folder}/a.jsonl:6",
        "source_weights": f"{folder}/a.jsonl=2",
        "method": "reap+refit",
    }
    project.make(lm_eval_folder="tasks", lm_eval_tasks="sifting", fidelity=False)
    (project.checkpoint,) = project.results.glob("checkpoints/*")
    return project


def test_a_later_evaluation_adds_to_the_card_and_keeps_what_its_publisher_wrote(written):
    path = written.checkpoint / "README.md"
    assert "| sifting " in path.read_text() and "Answer KL, a.jsonl" not in path.read_text()
    path.write_text(path.read_text() + "\nThanks to all.\n")
    written.make(lm_eval_folder="tasks", lm_eval_tasks="sifting,sayings", limit=2)
    card, smaller = ModelCard.load(path), written.summary()[1]
    assert (card.data.base_model, card.data.license) == ("org/Base", "mit")
    assert card.text.lstrip().startswith("# Base-reap-refit-6e") and card.text.endswith("Thanks to all.\n")
    rows = {line.split("|")[1].strip(): line for line in card.text.splitlines() if line.startswith("|")}
    assert (
        "{:.4f} ({:.4f} to {:.4f})".format(*(float(smaller[f"answer_kl{end}"]) for end in ("", "_low", "_high")))
        in rows["Answer KL, a.jsonl"]
    )
    assert "12 tasks, acc_norm" in rows["sifting"] and "2 tasks, partial" in rows["sayings"]


def test_an_export_loads_and_holds_no_local_path(written, tmp_path, capsys):
    main([str(written.checkpoint), str(tmp_path)])
    (copy,) = tmp_path.iterdir()
    assert f"hf upload Base-reap-refit-6e {copy}" in capsys.readouterr().out
    assert {path.name for path in copy.iterdir()} == {path.name for path in written.checkpoint.iterdir()}
    for path in copy.iterdir():
        assert path.stat().st_nlink == 1 and written.folder.name.encode() not in path.read_bytes(), path
    assert (copy / "model.safetensors").read_bytes() == (written.checkpoint / "model.safetensors").read_bytes()
    assert tiny.load(copy).config.num_local_experts == 6
    assert export(copy, tmp_path / "named") == tmp_path / "named"


def test_a_card_that_was_given_a_local_path_is_warned_of(written, tmp_path, capsys):
    checkpoint = tiny.copy(written.checkpoint, tmp_path / "edited")
    (checkpoint / "README.md").write_text("Trained on /home/me/rows.jsonl")
    main([str(checkpoint), str(tmp_path / "copy")])
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [str(tmp_path / "copy/README.md")]


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_the_paths_and_keys_that_a_trainer_left_in_a_config_are_not_exported(written, tmp_path, name):
    checkpoint = tiny.copy(written.checkpoint, tmp_path / "edited")
    kept = {"extra_special_tokens": ["/a/b"], "switch": "/nothink", "base": "org/model", "stop_token": "/a/b"}
    paths = {"data": "/lustre/SECRET/rows.jsonl", "runs": [{"out": "~/SECRET/1"}, "C:\\SECRET\\2"]}
    tiny.edit_json(checkpoint / name, **kept, **paths, token="SECRET", use_auth_token="SECRET", wandb_api_key="SECRET")
    text = (export(checkpoint, tmp_path / "copy") / name).read_text()
    assert "SECRET" not in text
    assert json.loads(text).items() >= (kept | {"data": "rows.jsonl", "runs": [{"out": "1"}, "2"]}).items()


def test_the_path_that_an_earlier_api_put_in_the_card_is_not_exported(written, tmp_path):
    earlier = tiny.copy(written.checkpoint, tmp_path / "earlier")
    settings = json.loads((earlier / "winnow.json").read_text())["settings"]
    tiny.edit_json(earlier / "winnow.json", settings=settings | {"benchmark_data": "/srv/evalplus"})
    card, line = (earlier / "README.md").read_text(), '      "seed": 42,\n'
    (earlier / "README.md").write_text(card.replace(line, f'{line}      "benchmark_data": "/srv/evalplus",\n'))
    copy = export(earlier, tmp_path / "copy")
    assert line in card == (copy / "README.md").read_text() and "/srv" not in (copy / "winnow.json").read_text()


def test_a_bad_export_is_refused_and_changes_nothing(written, tmp_path):
    (tmp_path / "Base-reap-refit-6e").write_text("mine")
    damaged = shutil.copytree(written.results, tmp_path / "results") / "checkpoints" / written.checkpoint.name
    (damaged / "tokenizer.json").unlink()
    for source, target, cause in (
        (written.checkpoint, tmp_path / "a+b", "no valid name on the Hub. Try .*Base-reap-refit-6e"),
        (written.checkpoint, tmp_path, "exists already"),
        (written.checkpoint, written.checkpoint / "copy", "inside the checkpoint"),
        (written.results, tmp_path / "copy", "has no winnow.json"),
        (damaged, tmp_path / "copy", "tokenizer.json is missing"),
    ):
        with pytest.raises(WinnowError, match=cause):
            export(source, target)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("release", ["5fe4d2b/results", "0d40bce/results"])
def test_an_earlier_releases_checkpoint_is_exported_with_a_new_card(release, tmp_path):
    results = shutil.copytree(STORED / release, tmp_path / "results")
    copy = export(max(results.glob("checkpoints/*")), tmp_path)
    assert f"# {copy.name}\n" in (copy / "README.md").read_text()
    assert json.loads((copy / "winnow.json").read_text())["plan"]["layers"]


@pytest.mark.parametrize("model", ["/home/x/My model (v2)", "..", "/x/模型", "/x/" + "a" * 200, "/x/a--b..c.git"])
def test_any_models_name_gives_a_valid_hub_name(model):
    validate_repo_id(hub_name({"settings": {"model": model, "method": "a+b"}, "plan": {"experts": 4}}))


def test_hub_sources_keep_their_names_and_files_that_end_alike_stay_apart():
    settings = {"dataset": "code/train.jsonl:1,maths/train.jsonl:2,org/rows[a](b):3,private/rows:4"}
    record = {"settings": settings, "data": [{"source": "org/rows[a](b)", "revision": "c0ffee"}]}
    assert public_settings(record)["dataset"] == "train.jsonl:1,2-train.jsonl:2,org/rows[a](b):3,rows:4"
