"""The check in vLLM fails where it should. A stand-in answers for vLLM, with stock transformers."""

import json
import runpy
import subprocess
import sys

import pytest

from winnow.model.architecture.vllm import ARCHITECTURES

from paths import ROOT

CHECK = ROOT / "benchmarks" / "vllm_check"
TABLE = runpy.run_path(str(CHECK / "table.py"))
STAND_IN = f"""#!{sys.executable}
import json, sys, torch, transformers
print(json.dumps({{"version": "0", "device": "cpu", "architectures": {sorted(ARCHITECTURES)}}}), flush=True)
for line in sys.stdin:
    request = json.load(open(line.strip()))
    options = {{"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}}
    options = {{}} if request["folder"].endswith(("source", "damaged")) else options
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(request["folder"], **options)
    except RuntimeError as error:  # it takes one scheme for all experts, which `mixed` does not have
        print(json.dumps({{"loaded": False, "error": str(error)}}), flush=True)
        continue
    ids = torch.tensor(request["prompts"])
    found = torch.nn.Module.float(model)(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
    print(json.dumps({{"loaded": True, "log_probabilities": found.flatten().tolist()}}), flush=True)
"""


@pytest.mark.parametrize(
    ("outcomes", "control", "count"),
    [
        ({"source": "matches", "int4": "matches", "fp8": "not offered"}, "differs", 0),
        ({"source": "matches", "int4": "differs", "fp8": "loads"}, "differs", 2),
        ({"source": "loads", "original": "loads", "int4": "fails"}, "differs", 1),
        ({"source": "fails", "original": "matches"}, "differs", 1),
        ({"source": "fails", "original": "fails"}, "differs", 0),
        ({"source": "matches"}, "matches", 1),
    ],
)
def test_an_output_that_does_worse_than_its_original_is_a_fault(outcomes, control, count):
    cells = {name: {"outcome": outcome, "error": ""} for name, outcome in outcomes.items()}
    assert len(TABLE["faults"]({"families": {"mixtral": cells}, "control": {"outcome": control}})) == count


@pytest.mark.slow
def test_a_runtime_that_ignores_global_scales_fails_the_check(tmp_path):
    (python := tmp_path / "python").write_text(STAND_IN)
    python.chmod(0o755)
    words = [sys.executable, CHECK, python, tmp_path, "mixtral", "--dtype", "float32"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 1 and "mixtral in nvfp4 differs" in done.stderr
    assert "| `mixtral` | Matches | Matches | Differs | Matches | Fails |" in done.stdout
    assert json.loads((tmp_path / "results.json").read_text())["control"]["outcome"] == "differs"
