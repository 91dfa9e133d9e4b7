"""Check what must hold for every Mixture-of-Experts architecture, against stock transformers alone.

`python tests/support/conformance.py` runs it on all of them, and writes docs/support.md.
"""

import re
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from transformers.models.auto import configuration_auto, modeling_auto

from winnow.errors import WinnowError
from winnow.evaluate.code.answers import generate_answers
from winnow.evaluate.code.prompts import PromptSet
from winnow.evaluate.fidelity import final_states
from winnow.evaluate.harness.shared_starts import can_share, log_likelihoods
from winnow.evaluate.inference.load import load_model
from winnow.model.architecture.derive import Architecture
from winnow.model.checkpoint.weights import Weights
from winnow.prune.checkpoint.plan import LayerPlan
from winnow.prune.methods.calibration import Weighted
from winnow.quantise.sensitivity import measure_sensitivities

import planning
import tiny
from generating import generation_options
from paths import ROOT

TABLE = ROOT / "docs" / "support.md"
VLLM_HEADING = "\n## In vLLM\n"  # benchmarks/vllm_check writes the page from there on
TOKENS = tiny.tokens([13, 7, 13])
REAL = TOKENS.attention_mask.bool()
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
BARRED = -1e4
MODELS = Path(transformers.__file__).parent / "models"
# By `model_type`, the name of the class that generates text.
GENERATORS = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def model_types():
    """Return the folder in transformers of each `model_type` whose code, or whose text model's, has experts.

    Where a folder has text generators, only those are listed.
    """
    sources = MODELS.glob("*/modeling_*.py")
    has_experts = re.compile(r"^@use_experts_implementation|^class \w+(Experts|CDMoE)\(nn", re.MULTILINE)
    folders = {path.parent.name for path in sources if has_experts.search(path.read_text(encoding="utf-8"))}
    homes = {name: configuration_auto.model_type_to_module_name(name) for name in GENERATORS}
    found = {name: folder for name, folder in homes.items() if folder in folders}
    by_class = {GENERATORS[name]: folder for name, folder in found.items()}  # some have only a config
    found = {name: by_class[generator] for name, generator in GENERATORS.items() if generator in by_class} | found
    wrappers = (name for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name not in found)
    found |= {name: homes[name] for name in wrappers if _parts(homes[name]) & found.keys()}
    others = {configuration_auto.model_type_to_module_name(name): name for name in transformers.CONFIG_MAPPING}
    return dict(sorted((found | {others[folder]: folder for folder in folders - set(found.values())}).items()))


def _parts(folder):
    """Return the `model_type` of each part that a multimodal model takes from another folder by default."""
    text = "".join(path.read_text(encoding="utf-8") for path in (MODELS / folder).glob("configuration_*.py"))
    return set(re.findall(r'(?:SubConfigSpec\([^)]*model_type=|CONFIG_MAPPING\[)"([\w-]+)"', text))


def outcome(model_type, folder):
    """Return the architecture's cell in the table. One that is neither refused nor right raises."""
    source = folder / "source"
    try:
        if model_type not in GENERATORS:
            Architecture({"model_type": model_type})
        tiny.synthetic(model_type, source)
        layers = planning.evidence(source, TOKENS)
    except WinnowError as refusal:
        # A tiny config that its class rejects is our fault, and no refusal.
        reasons = r"is not supported: (.*)\. See|(\S+ is loaded through \w+|\S+ is not a causal language model)"
        reason = re.search(reasons, str(refusal))
        assert reason, refusal
        return f"Refused: {reason[1] or reason[2]}"
    check(source, layers, folder)
    sensitivities = measure_sensitivities(tiny.runner(source), Weighted.evenly(TOKENS), 0, "test")
    assert all(sensitivities[f"experts.{layer}.down"] > 0 for layer in layers) and sensitivities["embeddings"] > 0
    limits = {"reroute": "`reconstruct`, `razor` and `ream`", "refit": "`+refit`", "merge": "merges"}
    unable = Weights(source).layout.unable
    return "Passes" + "".join(f", without {limits[ability]}: {reason}" for ability, reason in unable.items())


def check(source, layers, folder, load=tiny.load):
    """Check pruning and merging. `layers` is Winnow's evidence on TOKENS."""
    check_merge(source, layers, check_pruning(source, layers, folder, load), folder, load)


def check_pruning(source, layers, folder, load):
    """Check the logits, statistics, pruned checkpoint and its answers, and return the pruned model."""
    layout, original = Weights(source).layout, load(source)
    with recording(original) as seen:
        logits = original(**vars(TOKENS), use_cache=False).logits[REAL]
    text_parameters = layout.parts.layers + layout.parts.head + layout.parts.embeddings  # towers are never loaded
    runner = tiny.runner(source, memory_bytes=4 * text_parameters)
    assert not runner.is_resident
    assert_close(runner.logits(final_states(runner, {"text": TOKENS}, "test")["text"]), logits, **CLOSE)
    assert len(seen) == len(layers)
    for evidence, (experts, call) in zip(layers.values(), seen.items(), strict=True):
        check_statistics(evidence.statistics, experts, call)

    can_reroute = "reroute" not in layout.unable
    planned = planning.plan(source, layers, "reconstruct" if can_reroute else "reap", 6)
    pruned = load(planning.write(planned, folder / "pruned"))
    with barring(original, pruned, planned.plan), recording(original) as seen_barred:
        barred_logits = original(**vars(TOKENS), use_cache=False).logits[REAL]
    pruned_logits = pruned(**vars(TOKENS), use_cache=False).logits[REAL]
    assert_close(pruned_logits, barred_logits, **CLOSE)
    assert not torch.allclose(pruned_logits, logits, **CLOSE)
    if can_reroute:
        first, experts = layout.moe_layers[0], next(iter(seen))
        change = (seen_barred[experts]["output"] - seen[experts]["output"]).square().sum(1)
        measured = (change / layers[first].probed.probe.stream_norm ** 2).mean()
        assert planned.plan.layers[first].error == pytest.approx(float(measured), rel=2e-3)
    check_generation(folder / "pruned", pruned)
    return pruned


@contextmanager
def recording(model):
    """Record the real tokens' inputs, ids, gates and output, for each stock experts module in order."""
    seen, real = {}, REAL.flatten()

    def record(experts, args, output):
        seen[experts] = dict(zip(("inputs", "ids", "gates", "output"), (t[real] for t in (*args, output)), strict=True))

    def record_llama4(block, args, output):
        inputs = args[0].flatten(0, 1)
        gates, ids = block.router(inputs)[0].topk(block.top_k)
        record(block, (inputs, ids, gates), output[0] - block.shared_expert(inputs))

    modules = list(model.get_decoder().modules())
    hooks = [module.register_forward_hook(record) for module in modules if hasattr(module, "is_concatenated")]
    hooks += [
        block.register_forward_hook(record_llama4) for block in modules if type(block).__name__ == "Llama4TextMoe"
    ]
    yield seen
    for hook in hooks:
        hook.remove()


def check_statistics(statistics, experts, call):
    for expert in range(len(statistics.count)):
        rows, places = (call["ids"] == expert).nonzero().T
        inputs, gates = call["inputs"][rows], call["gates"][rows, places, None]
        assert statistics.count[expert] == len(rows)
        if not len(rows):
            continue
        if type(experts).__name__ == "Llama4TextMoe":
            gated = experts.experts((inputs * gates).repeat(experts.num_experts, 1)).chunk(experts.num_experts)[expert]
        else:
            gated = experts(inputs, torch.full((len(rows), 1), expert), gates)
        assert_close(statistics.gated_norm_sum[expert].float(), gated.norm(dim=1).sum(), **CLOSE)


class _BarredLogits(TorchFunctionMode):
    def __init__(self, removed_by_router):
        super().__init__()
        self.removed = removed_by_router

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.nn.functional.linear and args[1].data_ptr() in self.removed:
            result[..., self.removed[args[1].data_ptr()]] = BARRED
        return result


@contextmanager
def barring(original, pruned, plan):
    """Stop the original's routers from choosing the experts that the plan removes.

    The routers are whatever, outside the experts, stock transformers loads smaller from the pruned checkpoint.
    """
    smaller, routers = pruned.state_dict(), {}
    for name, tensor in original.state_dict().items():
        if tensor.shape != smaller[name].shape and ".experts." not in name:
            keep = plan.layers[int(re.search(r"\.(\d+)\.", name)[1])].keep
            removed = [expert for expert in range(8) if expert not in keep]
            if tensor.squeeze().ndim == 2:
                routers[tensor.data_ptr()] = removed
            elif "bias" in name:
                tensor[..., removed] = BARRED
    for name, table in original.state_dict().items():
        if name.endswith(".tid2eid"):
            layer = int(re.search(r"\.(\d+)\.", name)[1])
            table.copy_(torch.tensor([redirected(row, plan.layers[layer]) for row in table.tolist()]))
    assert len(routers) == len(plan.layers)
    with _BarredLogits(routers):
        yield


def redirected(row, plan):
    """Return a row of a hash-routed layer's table, with a substitute in the place of each removed expert."""
    row = list(row)
    for place, expert in enumerate(row):
        if expert not in plan.keep:
            row[place] = next(substitute for substitute in plan.substitutes[expert] if substitute not in row)
    return row


def check_merge(source, layers, pruned, folder, load):
    planned = planning.plan(source, layers, "m_smoe", 6)
    merged = load(planning.write(planned, folder / "merged"))
    assert merged.num_parameters() == pruned.num_parameters()

    # Whatever the order of its neurons, an expert merged from 1 and 2 must compute the same.
    groups, shares = [[0], [1, 2], [3], [4], [5, 6], [7]], [[1], [0.5, 0.5], [1], [1], [0.5, 0.5], [1]]
    keep, width = [group[0] for group in groups], next(iter(planned.alignments.values())).shape[1]
    shuffled = torch.randperm(width, generator=torch.Generator().manual_seed(0)).repeat(8, 1)

    def logits(name, layer_plan, orders):
        plan = planned.plan.model_copy(update={"layers": dict.fromkeys(layers, layer_plan)})
        changed = replace(planned, plan=plan, alignments=dict.fromkeys(layers, orders))
        return load(planning.write(changed, folder / name))(**vars(TOKENS), use_cache=False).logits[REAL]

    unmerged = LayerPlan(keep=keep, substitutes={2: [1, 0], 6: [5, 0]})
    halves = unmerged.model_copy(update={"groups": groups, "weights": shares})
    in_order = logits("in order", halves, None)
    assert_close(logits("reordered", halves, shuffled), in_order, **CLOSE)
    assert not torch.allclose(logits("unmerged", unmerged, None), in_order, **CLOSE)


def check_generation(folder, stock):
    tokenizer, compute = tiny.tokenizer(None), tiny.compute()
    tasks = [{"task_id": prompt, "prompt": prompt} for prompt in ("x = 1", "x = [1, 2] + y")]
    prompt_set = PromptSet(tokenizer, "smoke", tasks, generation_options(max_new_tokens=4))
    model, requests = load_model(Weights(folder), compute), [([5, 6], [7]), ([5, 6], [8, 9]), ([5], [9]), ([7], [5, 6])]
    if can_share(model, requests, 100):
        for (start, rest), (found, _) in zip(
            requests, log_likelihoods(model, requests, 64, lambda _: None), strict=True
        ):
            log_p = stock(torch.tensor([start + rest])).logits[0, len(start) - 1 : -1].log_softmax(-1)
            assert_close(torch.tensor(found), log_p[range(len(rest)), rest].sum(), **CLOSE)
    for answer in generate_answers(model, compute, prompt_set, prompt_set.questions):
        ids = torch.tensor([tokenizer.encode(answer["task_id"] + "\n")])
        stock.generation_config = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=tiny.EOS)
        whole = stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids))
        assert answer["code"] == tokenizer.decode(whole[0], skip_special_tokens=True)


def documented():
    """Return the table's cells, by `model_type`."""
    rows = TABLE.read_text(encoding="utf-8").partition(VLLM_HEADING)[0].partition("|---|---|")[2]
    return dict(re.findall(r"^\| `(\S+)` \| (.*) \|$", rows, re.MULTILINE))


def write_table():
    cells = {}
    for model_type in model_types():
        with tempfile.TemporaryDirectory() as folder:
            cells[model_type] = outcome(model_type, Path(folder))
        print(model_type, cells[model_type], file=sys.stderr)
    TABLE.write_text(page(cells), encoding="utf-8")


def page(cells):
    """Return the text of docs/support.md, from the table's cells by `model_type`."""
    folders = model_types()
    passed = {folders[model_type] for model_type, cell in cells.items() if cell.startswith("Passes")}
    rows = "".join(f"| `{model_type}` | {cell} |\n" for model_type, cell in cells.items())
    in_vllm = "".join(TABLE.read_text(encoding="utf-8").partition(VLLM_HEADING)[1:])
    return f"""# Supported architectures

`python tests/support/conformance.py` writes this table. Of the {len(set(folders.values()))} Mixture-of-Experts \
architectures in transformers {transformers.__version__},
{len(passed)} pass; some have a second `model_type` for their text model alone. Each was run as a tiny random model, \
and compared with
stock transformers: its logits one layer at a time, its statistics, the error that `reconstruct` predicts, the pruned
and the merged checkpoint, and generated answers. [Models](models.md) says what is derived and how.

| `model_type` | Outcome |
|---|---|
{rows}{in_vllm}"""


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_table()
