"""`{gpus}` in `server_command` is a count that the scored checkpoint splits over."""

import pytest
from test_resources import pipeline, warnings_of  # noqa: F401

from winnow.run.resolve import variants
from winnow.run.resolve.sizes import FormatSizes

import real_configs

COMMAND = "env {checkpoint} {port} {gpus}"


@pytest.mark.parametrize(("flag", "is_refused"), [("", True), (" --enable-expert-parallel", False)])
def test_eight_gpus_would_cut_qwens_groups_of_64(pipeline, flag, is_refused, monkeypatch):  # noqa: F811
    monkeypatch.setattr(variants, "predict_sizes", lambda *_: {"int4": FormatSizes(runtimes=["vllm"])})
    layout, config = real_configs.layout("Qwen3-30B-A3B"), {"format": "int4", "server_command": COMMAND + flag}
    assert ("Set it to 4" in warnings_of(pipeline(layout, gpus=8, gpus_per_job=8, **config))) == is_refused
    assert "Set it to" not in warnings_of(pipeline(layout, gpus=8, gpus_per_job=4, **config))
