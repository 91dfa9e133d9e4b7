import contextlib
import re

import pytest
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

import conformance

MODEL_TYPES = conformance.model_types()
DOCUMENTED = conformance.documented()
PAGE = conformance.TABLE.read_text(encoding="utf-8")
IS_DOCUMENTED_VERSION = f"transformers {transformers.__version__}," in PAGE
# These add routers, attention and limits that the families of test_published.py lack. A refusal is quick too.
QUICK = {"deepseek_v32", "ergo", "hunyuan_v1_moe", "lfm2_moe", "phimoe", "sarvam_moe", "unlimited_ocr"}


def cases():
    for model_type in MODEL_TYPES:
        is_quick = model_type in QUICK or DOCUMENTED.get(model_type, "").startswith("Refused")
        yield pytest.param(model_type, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize("model_type", list(cases()))
def test_an_architecture_is_right_or_refused_as_documented(model_type, tmp_path):
    outcome = conformance.outcome(model_type, tmp_path)
    if IS_DOCUMENTED_VERSION:
        assert outcome == DOCUMENTED.get(model_type)
    elif DOCUMENTED.get(model_type, "").startswith("Passes"):
        assert outcome.startswith("Passes")


def test_every_text_generator_whose_config_has_experts_is_checked():
    # `model_types` searches the models' code, so the configs are an independent source.
    def has_experts(model_type):
        paths = (conformance.MODELS / model_type_to_module_name(model_type)).glob("configuration_*.py")
        return any(re.search(r"^    \w*experts\w*: ", path.read_text(encoding="utf-8"), re.MULTILINE) for path in paths)

    expected = set(filter(has_experts, conformance.GENERATORS))
    assert "mixtral" in expected and "llama" not in expected
    assert expected - MODEL_TYPES.keys() == set()


@pytest.mark.slow
def test_every_multimodal_model_whose_default_text_model_has_experts_is_checked():
    expected = set()
    for model_type in conformance.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        with contextlib.suppress(ImportError, OSError, ValueError):  # it has no defaults, or needs another library
            if transformers.CONFIG_MAPPING[model_type]().get_text_config().model_type in MODEL_TYPES:
                expected.add(model_type)
    assert "kimi_k25" in expected
    assert expected - MODEL_TYPES.keys() == set()


@pytest.mark.skipif(not IS_DOCUMENTED_VERSION, reason="docs/support.md is for another version of transformers")
def test_the_page_lists_and_counts_exactly_the_architectures_that_are_checked():
    assert list(DOCUMENTED) == list(MODEL_TYPES), "Run `python tests/support/conformance.py`."
    assert conformance.page(DOCUMENTED) == PAGE
