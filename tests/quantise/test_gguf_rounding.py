"""Winnow's own GGUF files: llama.cpp runs them, they are no larger than its own, and they lose less."""

import os

import gguf
import numpy as np
import pytest

from winnow.errors import WinnowError
from winnow.quantise import calibrated
from winnow.quantise.llama_cpp import rounding
from winnow.quantise.llama_cpp.conversion import converting
from winnow.quantise.llama_cpp.convert import convert, quantise
from winnow.quantise.llama_cpp.draft import Draft
from winnow.quantise.llama_cpp.importance import write_importance
from winnow.quantise.llama_cpp.inputs import tensor_sensitivities
from winnow.quantise.llama_cpp.outline import read_outline
from winnow.store.files import read_record
from winnow.store.saves import Saves

import gguf_models
import tiny
from gguf_models import CONVERTER, FAMILIES, needs_llama_cpp
from gguf_rounding import OTHER_TOKENS, TOKENS, kl_of, sensitivities, values, write
from project import Project

pytestmark = needs_llama_cpp


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_file_is_no_larger_than_llama_quantizes_and_loses_less(family, tmp_path, monkeypatch):
    folder, converted, diagonals = gguf_models.shared(family), gguf_models.converted(family), {}
    fit, feedback, fit_layer, left_in_layers = rounding._Writer.write, rounding.Feedback, calibrated.fit_layer, []

    def noting_inputs(hessians, width):
        (made := feedback(hessians, width)).diagonals = hessians.diagonal(dim1=1, dim2=2)
        return made

    def noting_tensor(writer, tensor, matrices, weights, given):
        diagonals.setdefault(tensor.name, given.diagonals[0])
        return fit(writer, tensor, matrices, weights, given)

    def noting_layer(step, *arguments):
        rounder = fit_layer(step, *arguments)
        left_in_layers.extend(parameter.flatten() for parameter in step.layer.parameters())
        return rounder

    monkeypatch.setattr(calibrated, "fit_layer", noting_layer)
    monkeypatch.setattr(rounding, "Feedback", noting_inputs)
    monkeypatch.setattr(rounding._Writer, "write", noting_tensor)
    ours, stock, matrix = write(folder, tmp_path / "ours.gguf"), tmp_path / "stock.gguf", tmp_path / "matrix"
    write_importance(tiny.runner(folder, batch_tokens=1024), [(TOKENS, 1)], matrix, None, CONVERTER)
    quantise(converted, matrix, "Q3_K_M", stock, 1)
    assert 0.98 * stock.stat().st_size < ours.stat().st_size <= stock.stat().st_size
    reference = tiny.load(folder)(OTHER_TOKENS.input_ids).logits.flatten(0, 1)
    assert kl_of(ours, reference) < kl_of(stock, reference)

    # Later layers are fitted on the stream that the file's own values give, however the converter has arranged them.
    known, stored = np.unique(np.concatenate(left_in_layers)), values(ours)
    assert all(np.isin(stored[name], known).all() for name in diagonals)

    # The importance matrix is tested against llama-imatrix's, so this shows that each column got its own input.
    squares = {name.removesuffix(".in_sum2"): found for name, found in values(matrix).items()}
    dense = {name: found for name, found in diagonals.items() if "_exps" not in name}
    outline = read_outline((tensor_map := tiny.weights(folder).map), CONVERTER, folder)
    assert {*diagonals, "token_embd.weight"} <= tensor_sensitivities(tensor_map, outline, sensitivities(folder)).keys()
    assert len(dense) >= 8 and len(diagonals) >= len(dense) + 3
    assert all(np.corrcoef(found, squares[name].flatten())[0, 1] > 0.99 for name, found in dense.items())


@pytest.mark.parametrize("model", ["granite", tiny.slow("with mtp")])
def test_every_tensor_and_key_of_the_converters_file_arrives(model, tmp_path):
    folder, converted, name = gguf_models.shared("granite"), gguf_models.converted("granite"), "Tiny granite"
    if model == "with mtp":
        convert(folder := gguf_models.with_mtp(tmp_path / "glm"), converted := tmp_path / "glm.gguf", name, CONVERTER)
    before, after = values(converted), values(path := write(folder, tmp_path / "ours.gguf", name=name))
    assert list(before) == list(after)
    for name, original in before.items():
        error = np.linalg.norm(after[name] - original) / np.linalg.norm(original).clip(1e-9)
        assert error == 0 if original.ndim == 1 or "_inp" in name else error < 0.4, name
    theirs, ours = (
        {key: field.contents() for key, field in gguf.GGUFReader(p).fields.items()} for p in (converted, path)
    )
    assert {key for key in theirs if theirs[key] != ours[key]} - {"GGUF.kv_count"} == {"general.file_type"}


@pytest.mark.slow
def test_an_interrupted_job_goes_on_at_its_layer_unless_its_draft_is_cut_short(tmp_path, monkeypatch):
    folder, written = gguf_models.shared("granite"), []
    whole, path, store = (
        write(folder, tmp_path / "whole.gguf").read_bytes(),
        tmp_path / "a.gguf",
        Draft.write,
    )

    def stopping_once(draft, name, *arguments):
        written.append(name)
        if written.count(name) == 1 and name == "blk.1.ffn_up_exps.weight":
            raise KeyboardInterrupt
        store(draft, name, *arguments)

    monkeypatch.setattr(Draft, "write", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        write(folder, path, Saves(tmp_path / "saves", 0))
    assert write(folder, path, Saves(tmp_path / "saves", 0)).read_bytes() == whole
    assert written.count("blk.0.attn_q.weight") == 1
    assert {"blk.0.attn_q.weight", "blk.1.attn_q.weight"} <= Saves(tmp_path / "saves").record()["places"].keys()
    os.truncate(path, len(whole) // 4)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # it dies with a new draft and an old save
        patch.setattr(calibrated, "sweep", lambda *_, **__: 1 / 0)
        write(folder, path, Saves(tmp_path / "saves", 0))
    assert write(folder, path, Saves(tmp_path / "saves", 0)).read_bytes() == whole


@pytest.mark.slow
def test_a_conversion_takes_disk_only_for_the_tensors_in_use_and_tells_of_a_dead_converter(tmp_path, monkeypatch):
    whole, path = (
        {item.name: item for item in gguf.GGUFReader(gguf_models.converted("granite")).tensors},
        tmp_path / "a",
    )
    monkeypatch.setenv("UNFORKED", "1")  # a fork outlives its killed caller for a moment, and might still answer
    with converting(
        tiny.weights(folder := gguf_models.shared("granite")), folder, path, "Tiny", CONVERTER
    ) as converted:
        *names, last = reversed(whole)
        for name in names:
            assert np.array_equal(converted.tensor(name).data, whole[name].data)
            assert 512 * path.stat().st_blocks < whole[name].n_bytes + path.stat().st_size / 20
            converted.release()
        converted._converter.kill()
        with pytest.raises(WinnowError, match=r"converter failed on .* status -9"):
            converted.tensor(last)
    assert not path.exists()


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, gguf_models.shared("granite"))
    project.config |= {"format": "q3_k_m", "gguf_converter": CONVERTER}
    return project


@pytest.mark.slow
def test_the_workflow_writes_and_measures_pruned_and_whole_files_with_their_pins(project):
    project.run(ratio="0,0.25", format="q3_k_m,q8_0", tensor_types="attn_k=q5_k")
    rows = {(row["format"], row["ratio"]): row for row in project.summary()[1:]}
    assert float(rows["Q8_0", "0.0"]["kl"]) < float(rows["Q3_K_M", "0.0"]["kl"]) < float(rows["Q3_K_M", "0.25"]["kl"])
    checked = {}
    for ratio in ("0.0", "0.25"):
        folder = project.results / rows["Q3_K_M", ratio]["checkpoint"]
        assert {path.suffix for path in folder.iterdir()} == {".gguf", ".json", ".md", ""}
        how, settings = (read_record(folder / "winnow.json")[key] for key in ("quantisation", "settings"))
        assert how["file"].endswith("-winnow-Q3_K_M.gguf")
        assert (settings["quantiser"], settings["tensor_types"]) == ("winnow", {"attn_k": "Q5_K"})
        stored = {item.name: item.tensor_type.name for item in gguf.GGUFReader(folder / how["file"]).tensors}
        assert how["types"].items() <= stored.items() and stored["blk.1.attn_k.weight"] == "Q5_K"
        assert "Winnow chose each tensor's type" in (folder / "README.md").read_text()
        checked[ratio] = how["distilled"]["kl_before"]
        assert gguf.GGUFReader(folder / how["file"]).get_field("general.tags") or ratio == "0.0"  # from Winnow's card
    assert checked["0.25"] > 2 * checked["0.0"], "distillation compares a pruned model with the original"
    assert not list(project.results.glob("importance/*"))
    assert len(list(project.results.glob("sensitivity/*"))) == 1


@pytest.mark.slow
def test_auto_fills_the_budget_beside_a_stock_file_and_another_budget_gives_another_file(project):
    budget = int(1.1 * project.pipeline(ratio=0).run.variants[0].predicted_bytes)
    config = {"format": "auto,q3_k_m", "ratio": "0,0.25", "runtime": "llama.cpp", "quantiser": "llama.cpp"}
    jobs = project.make(**config, fit_gb=budget / 1e9)
    assert [jobs.count(name) for name in ("round_gguf", "quantise_gguf", "write_checkpoint")] == [2, 1, 0]
    rows = {(row["format"], row["ratio"]): row for row in project.summary()[1:]}
    assert float(rows["auto", "0.0"]["kl"]) < float(rows["Q3_K_M", "0.0"]["kl"])
    for ratio in ("0.0", "0.25"):
        (path,) = (project.results / rows["auto", ratio]["checkpoint"]).glob("*.gguf")
        assert 0.99 * budget < path.stat().st_size <= budget
        assert path.name.endswith(f"-winnow-{budget / 1e9:.4g}GB.gguf")
        assert read_record(path.parent / "winnow.json")["settings"]["fit_gb"] == budget / 1e9
    for row in rows.values():  # the settings on its card make the same file
        recorded = read_record(project.results / row["checkpoint"] / "winnow.json")["settings"]
        recipe = {
            key: recorded[key] for key in ("format", "ratio", "fit_gb", "runtime", "quantiser") if key in recorded
        }
        (again,) = project.pipeline(**recipe).checkpoints.values()
        assert again.location == project.results / row["checkpoint"]
    keys = (
        {job.key for job in project.pipeline(**config, fit_gb=size / 1e9).jobs("round_gguf")}
        for size in (budget, 1.01 * budget)
    )
    assert set.isdisjoint(*keys)


@pytest.mark.slow
def test_the_smallest_mix_is_winnows_too_and_the_1_bit_types_are_llama_cpps(project):
    assert project.make(ratio=0, format="iq2_xxs,iq2_m").count("round_gguf") == 2
    assert not [path for path in project.results.rglob("*.gguf") if path.parents[1].name != "checkpoints"]
    smaller, larger = sorted(project.summary()[1:], key=lambda row: float(row["size_gb"]))
    assert smaller["format"] == "IQ2_XXS" and float(smaller["kl"]) > float(larger["kl"]) > 0
    assert [job.name for job in project.pipeline(ratio=0, format="iq1_m").checkpoints.values()] == ["quantise_gguf"]


@pytest.mark.parametrize("typed", [r"blk\.\d{1,2}\.ffn=q4_k,attn=q6_k", r'{"blk\.\d{1,2}\.ffn": Q4_K, attn: Q6_K}'])
def test_a_pattern_is_read_as_typed(typed):
    pins = tiny.settings(format="Q4_K_M", tensor_types=typed).tensor_types
    assert list(pins.items()) == [(r"blk\.\d{1,2}\.ffn", "Q4_K"), ("attn", "Q6_K")]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tensor_types": "attn_k=q9_k"}, "`q9_k` is no type that Winnow rounds to"),
        ({"tensor_types": "attn_(=q4_k"}, "is no regular expression"),
        ({"tensor_types": "attn_k=q4_k", "quantiser": "llama.cpp"}, "Keep quantiser=winnow"),
        ({"tensor_types": "attn_k=q4_k", "format": "int4"}, "a `format` such as Q4_K_M"),
        ({"refit_tokens": 32, "seq_len": 64}, "refit_tokens=32: .* Raise it to 64"),
        ({"format": "auto"}, "format=auto fills a budget. Set fit_gb"),
        tiny.slow(
            {"format": "auto", "runtime": "llama.cpp", "fit_gb": 1e-4},
            "fit_gb=0.0001: the smallest that can be had is .* in auto",
        ),
        tiny.slow({"tensor_types": "atn_k=q4_k"}, "atn_k=Q4_K matches no tensor"),
        tiny.slow({"tensor_types": "exps=q8_0"}, "format=Q3_K_M: tensor_types .* more than this format has"),
        ({"tensor_types": "attn_k=q4_k", "format": "iq1_m"}, "a `format` such as Q4_K_M"),
    ],
)
def test_what_cannot_be_made_is_refused_at_the_start(project, config, message):
    with pytest.raises(WinnowError, match=message):
        project.pipeline(**config)
