"""What differs between releases of llama.cpp's converter. `.ci/run` runs this file with the current one too."""

import json
import resource
from contextlib import contextmanager

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from winnow.errors import WinnowError
from winnow.evaluate.servers.gguf_check import GgufCheck, check_without_weights
from winnow.evaluate.servers.gguf_model import running_gguf
from winnow.model.checkpoint.weights import Weights
from winnow.quantise.llama_cpp.convert import convert, quantise
from winnow.quantise.llama_cpp.files import write_importance_file

import gguf_models
import tiny
from gguf_models import CONVERTER, llama_tokenize, needs_llama_cpp

TOKENS = tiny.tokens([40], width=40)


def assert_converts(folder, reference, scratch):
    """Check that the model is accepted and sized at the start, and that its file predicts as `reference` does."""
    stored = Weights(folder).map
    check_without_weights(stored, folder, "tiny", CONVERTER, True, None)
    convert(folder, scratch / "converted.gguf", "tiny", CONVERTER)
    quantise(scratch / "converted.gguf", None, "F16", path := scratch / "model.gguf", 1)
    assert (
        0
        <= gguf_models.predicted_bytes(stored, stored.architecture.experts, "F16", CONVERTER, folder)
        - path.stat().st_size
        < 1024
    )
    with running_gguf(path, 48, scratch / "log", 1) as model:
        found = model.logits(model.states(TOKENS)).log_softmax(-1)
    expected = tiny.load(reference)(TOKENS.input_ids).logits[0].log_softmax(-1)
    error, scale = ((expected.exp() * (expected - other)).sum() for other in (found, expected.roll(1, 0)))
    assert error < 1e-3 * scale


@contextmanager
def room_for(size):
    """Let no file grow beyond that size. Python ignores the signal, so writes fail as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(("family", "key"), [("glm", "num_nextn_predict_layers"), ("qwen3.5", "mtp_num_hidden_layers")])
def test_mtp_layers_that_are_declared_without_tensors_are_left_out(family, key, tmp_path):
    folder = tiny.copy(gguf_models.shared(family), tmp_path / "model")
    tiny.edit_json(folder / "config.json", remove=["num_mtp_layers"], **{key: 1})
    assert_converts(folder, gguf_models.shared(family), tmp_path)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("declared", [1, 2])
def test_a_stored_mtp_layer_is_kept_only_if_the_config_declares_just_that(declared, tmp_path):
    tiny.edit_json(gguf_models.with_mtp(tmp_path / "model") / "config.json", num_nextn_predict_layers=declared)
    convert(tmp_path / "model", tmp_path / "model.gguf", "tiny", CONVERTER)
    file = gguf.GGUFReader(tmp_path / "model.gguf")
    layers = {tensor.name.split(".")[1] for tensor in file.tensors if tensor.name.startswith("blk.")}
    assert len(layers) == file.fields["glm4moe.block_count"].contents() == 2 + (declared == 1)


@needs_llama_cpp
@pytest.mark.slow
def test_fp8_with_one_scale_for_each_tensor_is_decoded(tmp_path):
    def rounded(name, tensor):
        if ".experts." not in name and "_proj" not in name:
            return {name: tensor}
        scale = tensor.float().abs().max() / 448
        return {
            name: (tensor / scale).to(torch.float8_e4m3fn),
            f"{name}_scale": scale,
            name.replace(".weight", ".input_scale"): scale * 2,
        }

    def decoded(name, tensor):
        parts = rounded(name, tensor)
        return {name: (parts[name].float() * parts.get(f"{name}_scale", 1)).half()}

    folder = tiny.rewrite(tiny.copy(gguf_models.shared("mixtral"), tmp_path / "model"), rounded)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    assert_converts(
        folder, tiny.rewrite(tiny.copy(gguf_models.shared("mixtral"), tmp_path / "decoded"), decoded), tmp_path
    )


@needs_llama_cpp
@pytest.mark.slow
def test_a_tokenizer_like_mixtrals_gives_a_conversation_its_ids(tmp_path):
    """It has merges but no tokenizer.model, adds BOS, and puts a space before a text but not after a special token."""
    text = "the weather there is rather better than the other winter, whether threshed or not"
    core = Tokenizer(models.BPE(byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    core.train_from_iterator([text], trainers.BpeTrainer(vocab_size=300, special_tokens=first, show_progress=False))
    learnt = json.loads(core.to_str()) | {"added_tokens": []}
    core = Tokenizer.from_str(json.dumps(learnt))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=gguf_models.TEMPLATE, **special)
    folder = gguf_models.save("mixtral", tmp_path / "model", tokenizer=tokenizer)

    convert(folder, converted := tmp_path / "converted.gguf", "tiny", CONVERTER)
    quantise(converted, None, "F16", tmp_path / "model.gguf", 1, GgufCheck(folder).repairs(converted, "tiny"))
    chat = [{"role": "user", "content": "rather the other, whether threshed there"}]
    rendered = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False)
    expected = tokenizer.encode(rendered, add_special_tokens=False)
    assert llama_tokenize(tmp_path / "model.gguf", rendered.removeprefix("<s>")) == expected


@needs_llama_cpp
@pytest.mark.slow
def test_a_disk_that_lacks_a_few_bytes_leaves_no_file(tmp_path):
    whole = gguf_models.converted("granite")
    with room_for(whole.stat().st_size - 100), pytest.raises(WinnowError, match="free disk space"):
        convert(gguf_models.shared("granite"), tmp_path / "converted.gguf", "Tiny granite", CONVERTER)
    quantise(whole, None, "Q8_0", path := tmp_path / "model.gguf", 1)
    size = path.stat().st_size
    path.unlink()
    with room_for(size - 100), pytest.raises(WinnowError, match="free disk space"):
        quantise(whole, None, "Q8_0", path, 1)
    assert not list(tmp_path.iterdir())


def test_a_disk_that_lacks_a_few_bytes_leaves_no_importance_matrix(tmp_path):
    entries, path = {"blk.0.ffn_up_exps.weight": (np.ones((8, 256)), np.ones(8))}, tmp_path / "matrix.gguf"
    write_importance_file(path, entries, 1, 1)
    size = path.stat().st_size
    path.unlink()
    with pytest.raises(WinnowError, match="Free some disk space"), room_for(size - 10):
        write_importance_file(path, entries, 1, 1)
    assert not path.exists()
