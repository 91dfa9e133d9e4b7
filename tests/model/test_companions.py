"""Which of a model's files reach a checkpoint and its export, and the adapters that are refused."""

import shutil
import subprocess
import sys

import pytest

from winnow.cli import export
from winnow.errors import WinnowError
from winnow.model.checkpoint.companions import SETTINGS_FILES
from winnow.model.checkpoint.headers import companion_files, unneeded_files
from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.write import write_description
from winnow.report.card import write_card

import hub_stand_in
import tiny
from paths import STORED
from project import Project

PRIVATE = (
    *("train.jsonl", "upload.py", "wandb/run-1/config.json", "hf_token.txt", "tokenizer_notes.txt", "license_key.txt"),
    *("checkpoint-500/tokenizer.json", "trainer_state.json", "recipe.yaml", ".env", "legal/draft.txt"),
)
LICENCES = {"LICENSE", "NOTICE.md", "USAGE_POLICY", "legal/our terms.txt"}
CARD = "---\nlicense: other\nlicense_link: ./legal/our%20terms.txt\n---\n"


def add(folder, names, text="SECRET"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def model(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint("granite"), tmp_path / "model")
    add(folder, LICENCES, "Terms")
    add(folder, ["README.md"], CARD)
    return folder


def test_only_the_models_files_are_written_and_exported_and_the_others_are_listed(model, tmp_path, capsys):
    expected = files(model) | {"winnow.json"}
    add(model, PRIVATE)
    project = Project(tmp_path, model)
    project.make("write_checkpoint")
    assert "'wandb/'" in capsys.readouterr().err
    (written,) = project.results.glob("checkpoints/*")
    export.main([str(written), str(tmp_path / "public")])
    printed = capsys.readouterr().out
    assert files(written) == files(tmp_path / "public") == expected
    assert all(name.partition("/")[0] in printed for name in PRIVATE) and "'legal/draft.txt'" in printed
    assert "wandb" not in (tmp_path / "public/winnow.json").read_text()
    add(model, ["train.jsonl"], "More rows")
    assert project.make("write_checkpoint") == []


def test_what_an_earlier_release_copied_into_a_checkpoint_is_not_exported(tmp_path, capsys):
    stored = max(STORED.glob("5fe4d2b/results/checkpoints/*"))
    earlier = tiny.copy(stored, tmp_path / "earlier")
    add(earlier, [*PRIVATE, "optimizer.safetensors", "adapter_config.json"])
    export.main([str(earlier), str(tmp_path / "public")])
    printed = capsys.readouterr()
    assert files(tmp_path / "public") == files(stored)
    assert "'optimizer.safetensors'" in printed.out and "'train.jsonl'" in printed.out and "adapter" in printed.err


def test_a_models_own_code_is_followed_through_its_imports(model):
    before = set(companion_files(model))
    tiny.edit_json(model / "config.json", text_config={"auto_map": {"AutoModel": "org/repo--modeling.Model"}})
    tiny.edit_json(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Tokenizer", None]})
    add(model, ["modeling.py"], "from .kernels.fast import f\nfrom . import (\n    layers,\n)\nimport upload\n")
    add(model, ["kernels/fast.py"], "def f():\n    from ..shapes import g\n")
    add(model, ["words.py"], "VOCAB_FILES_NAMES = {'vocab_file': 'words.dict'}\nDATA = 'train.jsonl'\n")
    add(model, ["layers.py", "shapes.py", "words.dict", "upload.py", "train.jsonl", "kernels/bench.py"], "")
    needed = {"modeling.py", "kernels/fast.py", "layers.py", "shapes.py", "words.py", "words.dict"}
    assert set(companion_files(model)) - before == needed
    assert unneeded_files(model) == ["kernels/bench.py", "train.jsonl", "upload.py"]


def test_a_link_out_of_the_folder_is_not_followed(model):
    add(model.parent, ["outside.txt"])
    add(model, ["README.md"], "---\nlicense_link: ../outside.txt\n---\n")
    assert all((model / name).resolve().is_relative_to(model) for name in companion_files(model))


def test_another_format_has_the_licence_and_nothing_that_describes_the_old_one(model, tmp_path):
    add(model, SETTINGS_FILES, '{"zero_point": true, "w_bit": 4}')
    project = Project(tmp_path, model)
    project.make("quantise", format="fp8")
    project.make("write_checkpoint")
    (quantised,), (source,) = (project.results.glob(f"checkpoints/model-{start}*") for start in ("fp8", "reap"))
    assert files(source) >= {*SETTINGS_FILES, *LICENCES}
    assert files(quantised) & {*SETTINGS_FILES, *LICENCES} == LICENCES
    earlier = tiny.copy(quantised, tmp_path / "earlier")
    add(earlier, SETTINGS_FILES, "{}")
    assert files(export.export(earlier, tmp_path / "public")) == files(quantised)


def test_a_gguf_folder_has_the_licence_that_its_card_links_to(model, tmp_path):
    add(folder := tmp_path / "gguf", ["model.gguf"], "GGUF")
    record = {"settings": {"model": str(model), "method": "none", "format": "Q8_0"}, "parameters": 1, "size_bytes": 4}
    record |= {"plan": {"experts": 8}, "quantisation": {"file": "model.gguf", "runtimes": ["llama.cpp"]}}
    write_description(folder, model, record)
    write_card(folder, model, Weights(model).layout)
    assert files(export.export(folder, tmp_path / "public")) == {"model.gguf", "README.md", "winnow.json", *LICENCES}
    shutil.rmtree(folder / "legal")  # as an earlier release left it
    assert "legal/our terms.txt" in files(export.export(folder, tmp_path / "again"))


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("key", ["model", "compare"])
def test_an_adapter_is_refused_by_name(model, tmp_path, key, is_alone):
    adapted = tmp_path / "adapted" if is_alone else tiny.copy(model, tmp_path / "adapted")
    add(adapted, ["adapter_config.json", "adapter_model.safetensors"], "{}")
    with pytest.raises(WinnowError, match=f"{key}=.*adapted holds a LoRA.*adapter_config.json.*merge_and_unload"):
        Project(tmp_path, model).pipeline(**{key: adapted})


def test_an_adapter_on_the_hub_is_refused_by_name(model, tmp_path):
    for folder in (tmp_path / "alone", tiny.copy(model, tmp_path / "beside")):
        add(folder, ["adapter_config.json", "adapter_model.safetensors"], "{}")
    code = (
        "from winnow.model import hub\n"
        "for name in ('org/alone', 'org/beside', 'org/model'):\n"
        "    try: print(hub.model_commit(name, None))\n"
        "    except hub.WinnowError as error: print(error)"
    )
    with hub_stand_in.serve({f"org/{name}": tmp_path / name for name in ("alone", "beside", "model")}) as (url, _):
        environment = Project(tmp_path, model).environment | hub_stand_in.online(url)
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).splitlines()
    assert [line.partition(" or other")[0] for line in printed] == [
        "model=org/alone holds a LoRA",
        "model=org/beside holds a LoRA",
        hub_stand_in.COMMIT,
    ]


def test_the_scripts_that_build_a_models_prompts_and_parse_its_answers_are_kept(model):
    needed = {"encoding/encoding_dsv32.py", "qwen3coder_tool_parser.py", "nano_v3_reasoning_parser.py"}
    add(model, [*needed, "data_parser.py", "encoding/rows.jsonl"], "")
    assert needed <= set(companion_files(model))
    assert unneeded_files(model) == ["data_parser.py", "encoding/rows.jsonl"]
