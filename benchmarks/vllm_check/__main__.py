"""Load each family's output in each format in vLLM, and compare its log-probabilities with Winnow's.

    python benchmarks/vllm_check VLLM_ENVIRONMENT/bin/python FOLDER [MODEL_TYPE ...] [--decode-kernels] [--write-page]

The models are small and random, so it needs no network. FOLDER keeps them, vLLM's logs and the results, and a second
call goes on where the first ended. It exits with 1 if vLLM refuses or misreads an output that Winnow offers it.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import models
import table
import torch
import transformers

from winnow.errors import WinnowError
from winnow.model.architecture.vllm import ARCHITECTURES
from winnow.model.checkpoint.weights import Weights


class Check:
    """Runs the families through one process of vLLM."""

    def __init__(self, arguments, worker):
        self.arguments, self.worker = arguments, worker

    def dtype(self, model_type):
        return "bfloat16" if model_type in models.IN_BFLOAT16 else self.arguments.dtype

    def reply(self):
        if not (line := self.worker.stdout.readline()):
            sys.exit(f"{self.arguments.python} could not run vLLM. Its error is above.")
        return json.loads(line)

    def compare(self, folder, expected=None):
        """Return what became of a checkpoint in vLLM."""
        dtype = self.dtype(folder.parent.name)
        request = {
            "folder": str(folder),
            "prompts": models.PROMPTS.tolist(),
            "decode_kernels": self.arguments.decode_kernels,
            "options": {"dtype": dtype} | self.arguments.options,
        }
        (path := folder.with_suffix(".json")).write_text(json.dumps(request))
        print(path, file=self.worker.stdin, flush=True)
        if "error" in (reply := self.reply()):
            return {"outcome": "loads" if reply["loaded"] else "fails", "error": reply["error"][:300]}
        errors = torch.tensor(reply["log_probabilities"]) - models.log_probabilities(expected or folder)
        error = float(errors.abs().quantile(0.75))
        return {"outcome": "matches" if error <= table.TOLERANCES[dtype] else "differs", "error": error, "dtype": dtype}

    def family(self, model_type, cells):
        """Fill in the cells that are missing, and yield the name of each."""
        folder = self.arguments.folder / model_type
        original, pruned = folder / "original", folder / "source"
        if not original.exists():
            models.write_original(model_type, original, self.dtype(model_type))
        if not Weights(original).layout.in_vllm:
            cells |= {format: {"outcome": "not offered"} for format in table.FORMATS}
            return
        if not pruned.exists():
            models.write_pruned(original, pruned)
        for format in (name for name in table.FORMATS if name not in cells):
            if "int4" in cells and table.is_unusable(cells):
                return
            cells[format] = self.compare(pruned) if format == "source" else self.quantised(pruned, format)
            yield format
            if format == "source" and cells[format]["outcome"] != "matches":  # it may be no fault of Winnow's
                cells["original"] = self.compare(original)
                yield "original"

    def quantised(self, pruned, format):
        try:
            runtimes = models.write_format(pruned, format, pruned.with_name(format))
        except WinnowError as refusal:
            return {"outcome": "not offered", "error": str(refusal)}
        return self.compare(pruned.with_name(format)) if "vllm" in runtimes else {"outcome": "not offered"}

    def control(self, model_type):
        """Return what became of a checkpoint that is wrong, and so must differ."""
        pruned = self.arguments.folder / model_type / "source"
        models.write_damaged(pruned, pruned.with_name("damaged"))
        return self.compare(pruned.with_name("damaged"), pruned)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the Python of an environment that has vLLM")
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("model_types", nargs="*", help="by default all, the most used first")
    parser.add_argument("--dtype", choices=table.TOLERANCES, default="bfloat16", help="GPUs' kernels take no float32")
    parser.add_argument("--decode-kernels", action="store_true", help="for hardware without quantised kernels")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    parser.add_argument("--write-page", action="store_true", help="put the results into docs/support.md")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.model_types) - set(table.families()):
        parser.error(f"{min(unknown)} is no model_type that passes in docs/support.md")
    return arguments


def main():
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    path, words = arguments.folder / "results.json", [arguments.python, Path(__file__).with_name("worker.py")]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        check = Check(arguments, worker)
        about = check.reply()
        lacking = sorted(ARCHITECTURES - set(about.pop("architectures")))
        about |= {name: getattr(arguments, name) for name in ("dtype", "decode_kernels", "options")}
        results = json.loads(path.read_text()) if path.exists() else {"about": about, "families": {}}
        if results["about"] != about:
            sys.exit(f"{arguments.folder} holds results for {results['about']}. Name another folder.")
        for model_type in arguments.model_types or table.families():
            cells = results["families"].setdefault(model_type, {})
            for name in check.family(model_type, cells):
                print(model_type, name, *cells[name].values(), flush=True)
                path.write_text(json.dumps(results, indent=1))
            if "control" not in results and cells["source"]["outcome"] == "matches":
                results["control"] = check.control(model_type)
            path.write_text(json.dumps(results, indent=1))
    if arguments.write_page:
        table.write_page(results)
    print(table.section(results))
    faults = table.faults(results) + [f"This vLLM lacks {name}, for which Winnow offers it." for name in lacking]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
