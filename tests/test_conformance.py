import pytest
import transformers

import conformance

MODEL_TYPES = conformance.model_types()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_an_architecture_is_right_or_refused_as_documented(model_type, tmp_path):
    outcome, documented = conformance.outcome(model_type, tmp_path), conformance.documented()
    if f"transformers {transformers.__version__}," in conformance.TABLE.read_text(encoding="utf-8"):
        assert outcome == documented.get(model_type)
    elif documented.get(model_type, "").startswith("Passes"):
        assert outcome.startswith("Passes")


def test_at_least_fifty_architectures_pass():
    passing = (model_type for model_type, cell in conformance.documented().items() if cell.startswith("Passes"))
    assert len({MODEL_TYPES[model_type] for model_type in passing if model_type in MODEL_TYPES}) >= 50
