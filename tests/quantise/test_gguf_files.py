import os
import subprocess
import sys

import gguf
import pytest

from winnow.errors import Unsupported, WinnowError
from winnow.model.checkpoint.weights import Weights
from winnow.quantise.formats import FORMATS, GGUF
from winnow.quantise.llama_cpp import tools
from winnow.quantise.llama_cpp.convert import convert, quantise
from winnow.quantise.llama_cpp.importance import write_importance
from winnow.quantise.llama_cpp.tools import check_architecture, find_converter, find_program

import gguf_models
import tiny
from gguf_models import CONVERTER, FAMILIES, needs_llama_cpp, predicted_bytes, predicted_sizes

TYPES = [name for name, format in FORMATS.items() if format.container is GGUF and not format.fills_budget]
QUICK_TYPES = [name for name in TYPES if not name.startswith(("IQ1", "IQ2"))]  # those take 10 s and more to start


def real_sizes(folder, converted, file_types, scratch):
    write_importance(tiny.runner(folder), [(tiny.tokens([30]), 1)], scratch / "matrix.gguf", None, CONVERTER)
    for name in file_types:
        quantise(converted, scratch / "matrix.gguf", name, scratch / f"{name}.gguf", 1)
    return {name: (scratch / f"{name}.gguf").stat().st_size for name in file_types}


def test_the_modules_for_the_workflow_import_no_torch():
    modules = "quantise.llama_cpp.tools quantise.llama_cpp.convert quantise.memory evaluate.servers.command"
    code = "".join(f"import winnow.{name}; " for name in modules.split()) + "import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_tools_are_found_or_their_install_command_is_given(tmp_path, monkeypatch):
    (programs := tmp_path / "build/bin").mkdir(parents=True)
    monkeypatch.setenv("PATH", str(programs))
    with pytest.raises(WinnowError, match=r"llama-quantize.*conda install -c conda-forge llama\.cpp"):
        find_program("llama-quantize")
    (programs / "llama-quantize").touch(0o755)
    with pytest.raises(WinnowError, match=r"gguf_converter.*pip download"):
        find_converter()
    (converter := tmp_path / tools.CONVERTER).touch()
    assert find_converter() == find_converter(converter) == find_converter(tmp_path) == converter
    with pytest.raises(WinnowError, match=r"gguf_converter=absent\.py: there is no such file"):
        find_converter("absent.py")
    monkeypatch.setattr(tools, "find_spec", lambda name: name != "sentencepiece")
    with pytest.raises(WinnowError, match="`pip install sentencepiece`"):
        find_converter()


@needs_llama_cpp
def test_an_architecture_that_the_converter_lacks_is_refused():
    check_architecture(find_converter(CONVERTER), {"architectures": ["Qwen3MoeForCausalLM"]})
    with pytest.raises(Unsupported, match="does not know WinnowMoeForCausalLM"):
        check_architecture(find_converter(CONVERTER), {"architectures": ["WinnowMoeForCausalLM"]})


@needs_llama_cpp
def test_a_file_has_its_predicted_size_and_names_no_path(tmp_path):
    folder = gguf_models.shared("granite")
    for name, size in real_sizes(folder, gguf_models.converted("granite"), ["Q4_K_M", "Q2_K"], tmp_path).items():
        assert 0 <= predicted_bytes(Weights(folder).map, 12, name, CONVERTER, folder) - size < 1024
    fields = gguf.GGUFReader(tmp_path / "Q2_K.gguf").fields
    assert fields["general.name"].contents() == "Tiny granite"
    assert fields["quantize.imatrix.file"].contents() == "imatrix.gguf"
    assert fields["tokenizer.chat_template"].contents() == gguf_models.TEMPLATE
    texts = " ".join(str(field.contents()) for key, field in fields.items() if key.startswith(("general", "quantize")))
    assert "0123456789ab" not in texts and os.sep not in texts


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_are_predicted_for_each_family(family, tmp_path):
    folder, file_types = gguf_models.shared(family), ["Q8_0", "Q4_K_M", "Q3_K_M"]
    stored = Weights(folder).map
    count = stored.architecture.experts
    predicted = predicted_sizes(stored, [count], file_types, CONVERTER, folder)
    for name, size in real_sizes(folder, gguf_models.converted(family), file_types, tmp_path).items():
        assert 0 <= predicted[name][count] - size < 1024


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "file_types"), [(10, ["Q2_K", "IQ3_XXS"]), (8, ["Q2_K", "Q4_0"]), (2, QUICK_TYPES)]
)
def test_sizes_with_fewer_experts_are_predicted_from_the_original(experts, file_types, tmp_path):
    original = gguf_models.shared("granite")
    predicted = predicted_sizes(Weights(original).map, range(2, 13), file_types, CONVERTER, original)
    folder = gguf_models.save("granite", tmp_path / "model", num_local_experts=experts)
    convert(folder, tmp_path / "model.gguf", "smaller", CONVERTER)
    for name, size in real_sizes(folder, tmp_path / "model.gguf", file_types, tmp_path).items():
        assert 0 <= predicted[name][experts] - size < 1024, name


@needs_llama_cpp
@pytest.mark.slow
def test_without_the_tokenizer_its_size_is_estimated(tmp_path):
    quantise(gguf_models.converted("granite"), None, "Q8_0", path := tmp_path / "model.gguf", 1)
    predicted = predicted_bytes(Weights(gguf_models.shared("granite")).map, 12, "Q8_0", CONVERTER)
    assert predicted == pytest.approx(path.stat().st_size, rel=0.002)


@needs_llama_cpp
@pytest.mark.slow
def test_a_dropped_layer_for_multi_token_prediction_is_left_out_of_the_size(tmp_path):
    stored = Weights(gguf_models.with_mtp(tmp_path / "model")).map
    quantise(gguf_models.converted("glm"), None, "Q8_0", tmp_path / "plain.gguf", 1)
    dropped, kept = (
        predicted_bytes(stored, 8, "Q8_0", CONVERTER, tmp_path / "model", keeps) for keeps in (False, True)
    )
    assert 0 <= dropped - (tmp_path / "plain.gguf").stat().st_size < 1024
    assert kept - dropped > 8 * 3 * 256 * 256


@needs_llama_cpp
@pytest.mark.slow
def test_the_types_that_need_a_matrix_are_those_that_llama_quantize_names():
    def needs_matrix(name):
        words = ["llama-quantize", "--dry-run", gguf_models.converted("granite"), name]
        return b"will require an imatrix" in subprocess.run(words, capture_output=True, check=True).stderr

    assert set(filter(needs_matrix, TYPES)) == {name for name in TYPES if FORMATS[name].needs_data}


@needs_llama_cpp
def test_a_failure_to_quantise_shows_the_last_lines_and_leaves_no_file(tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_bytes(gguf_models.converted("granite").read_bytes()[:100_000])
    with pytest.raises(WinnowError, match=r"(?s)format=Q8_0: llama-quantize failed.*not within the file bounds"):
        quantise(damaged, None, "q8_0", tmp_path / "out.gguf", 1)
    with pytest.raises(WinnowError, match="format=IQ2_XS needs an importance matrix"):
        quantise(damaged, None, "IQ2_XS", tmp_path / "out.gguf", 1)
    with pytest.raises(WinnowError, match=r"format=Q9 is no llama\.cpp format"):
        quantise(damaged, None, "Q9", tmp_path / "out.gguf", 1)
    assert list(tmp_path.iterdir()) == [damaged]


@needs_llama_cpp
@pytest.mark.slow
def test_an_unknown_tokenizer_is_refused_before_and_at_conversion(tmp_path):
    folder = tiny.copy(gguf_models.shared("granite"), tmp_path / "model")
    tiny.tokenizer().save_pretrained(folder)
    with pytest.raises(WinnowError, match=r"(?s)can't convert this model.*pre-tokenizer was not recognized"):
        predicted_bytes(Weights(folder).map, 8, "Q8_0", CONVERTER, folder)
    with pytest.raises(WinnowError, match=r"(?s)converter failed.*pre-tokenizer was not recognized"):
        convert(folder, tmp_path / "model.gguf", "name", CONVERTER)
    assert list(tmp_path.iterdir()) == [folder]
