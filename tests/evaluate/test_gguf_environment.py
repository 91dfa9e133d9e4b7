"""The user's own settings for llama.cpp change no result, but still choose devices."""

import shutil

import pytest
import torch

from winnow.errors import WinnowError
from winnow.evaluate.code.sandbox import sandbox_fault
from winnow.evaluate.servers.gguf_model import running_gguf
from winnow.quantise.llama_cpp import tools
from winnow.quantise.llama_cpp.tools import run_tool

import gguf_models
import tiny

SETTINGS = {
    "LLAMA_ARG_CACHE_TYPE_K": "q4_0",
    "LLAMA_ARG_ROPE_FREQ_BASE": "7",
    "LLAMA_ARG_NO_REPACK": "1",
    "LLAMA_API_KEY": "secret",
    "LLAMA_MOE_RANDOM_ROUTING": "1",
    "GGML_CUDA_CUBLAS_COMPUTE_TYPE": "f16",
    "AIP_MODE": "PREDICTION",
}
PLACES = {
    "CUDA_VISIBLE_DEVICES": "1",
    "GGML_VK_VISIBLE_DEVICES": "1",
    "GGML_BACKEND_PATH": "libggml-cuda.so",
    "LLAMA_ARG_N_GPU_LAYERS": "3",
    "LLAMA_ARG_DEVICE": "none",
    "LD_LIBRARY_PATH": "lib",
}


@gguf_models.needs_llama_cpp
def test_settings_in_variables_and_in_config_ini_change_no_prediction(tmp_path, monkeypatch):
    def states():
        with running_gguf(gguf_models.converted("granite"), 48, tmp_path / "log", 1) as model:
            return model.states(tiny.tokens([40], width=48))

    expected = states()
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[*]\ncache-type-v = q4_0\n")  # which later releases read
    for name, value in (SETTINGS | {"XDG_CONFIG_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    assert torch.equal(states(), expected)


def test_a_tool_gets_only_the_variables_that_choose_devices_and_libraries(monkeypatch):
    for name, value in (SETTINGS | PLACES).items():
        monkeypatch.setenv(name, value)
    given = dict(line.partition("=")[::2] for line in run_tool(["env"], "").splitlines())
    assert {name: given[name] for name in SETTINGS | PLACES if name in given} == PLACES


@pytest.mark.skipif(bool(sandbox_fault()), reason="needs bubblewrap")
def test_a_program_sees_neither_config_ini(tmp_path, monkeypatch):
    for folder in ("etc", ".config/llama.cpp"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.ini").write_text("[*]\n")
    monkeypatch.setattr(tools, "SYSTEM_CONFIG", tmp_path / "etc/config.ini")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    files = "etc/config.ini ${XDG_CONFIG_HOME:-~/.config}/llama.cpp/config.ini llama-server"
    (program := tmp_path / "llama-server").write_text(f"#!/bin/sh\nfor f in {files}; do [ ! -f $f ] || echo $f; done")
    program.chmod(0o755)
    assert run_tool([program], "", tmp_path) == "llama-server"
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(WinnowError, match=r"etc/config\.ini.*Install bubblewrap"):
        run_tool([program], "", tmp_path)
