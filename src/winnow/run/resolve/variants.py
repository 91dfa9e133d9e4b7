"""Decide which smaller models a run makes: every combination that the settings name, or those that suit `fit_gb`."""

import math
from collections.abc import Sequence
from itertools import product

from winnow.errors import WinnowError
from winnow.evaluate.subjects import Variant
from winnow.model.architecture.feasibility import kept_experts, ratio_keeping, workable_counts
from winnow.model.architecture.layout import Layout
from winnow.model.resolved import Original
from winnow.prune.methods.catalog import BEST_METHOD, best_method, find_method, split_method
from winnow.quantise.allocate import predicted_loss
from winnow.quantise.containers.base import FormatSizes
from winnow.quantise.formats import FORMATS, SOURCE, budget_formats
from winnow.quantise.llama_cpp.tools import MissingTool
from winnow.run.config.settings import Settings, refit_data_fault
from winnow.run.resolve.sizes import predict_sizes
from winnow.store.pins import Pins

_CANDIDATES = 4
# A format beyond either limit is tried only if it needs the fewest experts removed.
_MOST_USEFUL_RATIO, _ENOUGH_BITS = 0.5, 4
_WORTH_BUILDING = 0.8  # of the loss that is predicted with every expert
_NO_METHOD = "none"


class TooLarge(WinnowError):
    """No model fits the budget."""

    def __init__(self, fit_gb: float, least_bytes: int, fact: str, limits: str) -> None:
        super().__init__(f"fit_gb={fit_gb:g}: {fact}. Raise fit_gb, or change {limits}.")
        self.least_bytes, self.fact = least_bytes, fact


def named_variants(settings: Settings, model: Original, pins: Pins) -> list[Variant]:
    """Return every combination that the settings name."""
    try:
        sizes = predict_sizes(model, settings.format, settings, pins)
    except MissingTool:  # a rule's conda environment may have it, and the run's start checks that
        names = [name for name in settings.format if not FORMATS[name].container.programs]
        sizes = predict_sizes(model, names, settings, pins)
    if fault := next((format.fault for format in sizes.values() if format.fault), None):
        raise WinnowError(fault)
    for name, format in sizes.items() if "runtime" in settings.model_fields_set else ():
        if settings.runtime not in format.runtimes and (
            FORMATS[name].container.quantises or settings.runtime == "vllm"
        ):
            raise WinnowError(_unloadable(settings, name, format))
    combinations = product(settings.method, settings.ratio, settings.format)
    variants = [
        _variant(model.layout, settings, method, ratio, format, sizes.get(format, FormatSizes()))
        for method, ratio, format in combinations
        if ratio or FORMATS[format].container.quantises  # the other is the original
    ]
    for variant in variants:
        if refusal := sizes.get(variant.format, FormatSizes()).refusals.get(variant.experts):
            raise WinnowError(refusal)
    return sorted(dict.fromkeys(variants), key=lambda variant: bool(variant.steps))


def unchanged_variant(layout: Layout, settings: Settings) -> Variant:
    """Return what the variants that keep every expert are made from."""
    return _variant(layout, settings, _NO_METHOD, 0, SOURCE.name, FormatSizes())


def _variant(layout: Layout, settings: Settings, method: str, ratio: float, format: str, sizes: FormatSizes) -> Variant:
    if ratio:
        planner, later_steps = split_method(method)
        steps, groups = ("plan", *later_steps), kept_experts(layout, ratio, settings.multiple_of)
        keeps_slots = settings.merge_keep_router and find_method(method).kind == "merge"
    else:
        planner, steps, groups, keeps_slots = _NO_METHOD, (), layout.experts, True
    experts = layout.experts if keeps_slots else groups
    return Variant(
        planner=planner,
        steps=steps,
        ratio=ratio,
        groups=groups,
        experts=experts,
        original_experts=layout.experts,
        parameters=layout.parameters_with(experts),
        has_rival_methods=len(settings.method) > 1,
        format=format,
        predicted_bytes=sizes.size_bytes.get(experts, 0),
        projector_bytes=sizes.projector_bytes,
        projector_fault=sizes.projector_fault,
    )


def candidates(settings: Settings, fit_gb: float, model: Original, pins: Pins) -> tuple[list[Variant], list[str]]:
    """Return the variants that are built for a budget, and notices about them."""
    layout, given, budget = model.layout, settings.model_fields_set, round(1e9 * fit_gb)
    sizes, notices = _usable_formats(settings, model, pins)
    every_ratio = (ratio_keeping(layout, count) for count in workable_counts(layout, settings.multiple_of))
    ratios = sorted(settings.ratio if "ratio" in given else [0, *every_ratio])
    # For each method and format, the variants from the fewest experts removed to the most.
    series = [
        [_variant(layout, settings, method, ratio, *item) for ratio in ratios]
        for method in settings.method
        for item in sizes.items()
    ]
    series = [[item for item in variants if item.experts not in sizes[item.format].refusals] for variants in series]
    if not any(series):
        raise WinnowError(next(reason for format in sizes.values() for reason in reversed(format.refusals.values())))

    def loaded_bytes(variant: Variant) -> int:
        return _loaded_bytes(layout, variant, settings.runtime, sizes[variant.format].runtimes)

    fitting = (next((item for item in variants if loaded_bytes(item) <= 1e9 * fit_gb), None) for variants in series)
    if not (best_fits := list(dict.fromkeys(filter(None, fitting)))):
        least = min((variant for variants in series for variant in variants), key=loaded_bytes)
        keys = (f"`{key}`" for key in ("ratio", "format", "tensor_types") if key in given and getattr(settings, key))
        limits = ", ".join(keys) or f"runtime={settings.runtime}"
        decoded = ", which transformers decodes as it loads" if loaded_bytes(least) > least.predicted_bytes else ""
        fact = (
            f"the smallest that can be had is {_rounded_up(loaded_bytes(least) / 1e9):g} GB, with {least.experts} of "
            f"{layout.experts} experts in {least.format}{decoded}"
        )
        raise TooLarge(fit_gb, loaded_bytes(least), fact, limits)
    if settings.tensor_types and "ratio" not in given and all(variant.steps for variant in best_fits):
        _check_pins_cost_no_experts(settings, fit_gb, model, pins)
    if any(not variant.steps and not variant.is_quantised for variant in best_fits):
        return [], [f"The original fits in fit_gb={fit_gb:g} as it is, so no smaller model is made."]
    grown = [_grown(item, sizes[item.format], budget) for item in best_fits if not item.stored_as.has_any_size]
    if "format" not in given:  # where every weight could have 8 bits, `fp8` is faster to make and to serve
        grown = [item for item in grown if item.predicted_bytes != sizes[item.format].most_bytes.get(item.experts)]
    named, filled = _among_formats(settings, layout, sizes, grown), []
    for variants in (variants for variants in series if variants and variants[0].stored_as.has_any_size):
        within = [_grown(item, sizes[item.format], budget) for item in variants if item.predicted_bytes <= budget]
        filled += within if "ratio" in given else _likely_best(within)
    if 0 not in ratios:
        notices.append(
            f"fit_gb tries only ratio={settings.ratio}. Unset `ratio`, or add 0, to try keeping every expert."
        )
    return sorted(dict.fromkeys([*filled, *named]), key=lambda variant: bool(variant.steps)), notices


def _check_pins_cost_no_experts(settings: Settings, fit_gb: float, model: Original, pins: Pins) -> None:
    """Raise if every expert would fit without `tensor_types`."""
    unpinned, _ = candidates(settings.model_copy(update={"tensor_types": {}}), fit_gb, model, pins)
    if any(not variant.steps for variant in unpinned):
        named = ",".join(map("=".join, settings.tensor_types.items()))
        raise WinnowError(
            f"tensor_types={named}: with these types, {fit_gb:g} GB no longer hold every expert. Pin smaller types, "
            "or set `ratio` to remove some."
        )


def _among_formats(
    settings: Settings, layout: Layout, sizes: dict[str, FormatSizes], best_fits: list[Variant]
) -> list[Variant]:
    """Return a few of the variants that each fit with the fewest experts removed in their format."""
    given, methods = settings.model_fields_set, settings.method
    # Of the formats that fit with the same experts, only the largest is worth building.
    by_size = sorted(best_fits, key=lambda variant: (variant.ratio, variant.predicted_bytes))
    largest = {variant.unquantised: variant for variant in by_size}.values()
    whole, pruned = (
        [variant for variant in largest if bool(variant.steps) == is_pruned] for is_pruned in (False, True)
    )
    bits = {name: 8 * format.size_bytes[layout.experts] / layout.parameters for name, format in sizes.items()}
    # With that many bits, removing experts loses in the published comparisons, so one candidate is enough to show it.
    room = 1 if whole and "format" not in given and bits[whole[0].format] > _ENOUGH_BITS else _CANDIDATES - len(whole)
    useful = [
        variant for variant in pruned if variant.ratio <= _MOST_USEFUL_RATIO and bits[variant.format] <= _ENOUGH_BITS
    ]
    return [*whole, *_spread(pruned if "format" in given else useful or pruned[: len(methods)], room, len(methods))]


def _grown(variant: Variant, sizes: FormatSizes, budget: int) -> Variant:
    """Return the variant at the size that it gets within the budget, which only some formats fill."""
    most = sizes.most_bytes.get(variant.experts, variant.predicted_bytes)
    return variant.model_copy(update={"predicted_bytes": min(budget, most)})


def _likely_best(variants: list[Variant]) -> list[Variant]:
    """Return the variant with every expert, if there is one, and the one that should lose least if that is far less."""

    def loss(variant: Variant) -> float:
        return predicted_loss(variant.bits, 1 - variant.groups / variant.original_experts)

    whole = [variant for variant in variants if not variant.steps]
    most = _WORTH_BUILDING * min(map(loss, whole), default=math.inf)
    return [*whole, *sorted((variant for variant in variants if loss(variant) < most), key=loss)[:1]]


def _loaded_bytes(layout: Layout, variant: Variant, wanted: str, runtimes: list[str]) -> int:
    """Return the memory that a variant's weights take in the wanted runtime, or else in the one that loads it.

    transformers decodes quantised weights, except some formats on some GPUs.
    """
    runtime = wanted if wanted in runtimes else runtimes[0]
    if runtime != "transformers" or not (variant.is_quantised or layout.quantisation):
        return variant.predicted_bytes
    return max(
        variant.predicted_bytes, layout.parameters_with(variant.experts) * (4 if layout.dtype == "float32" else 2)
    )


def _usable_formats(settings: Settings, model: Original, pins: Pins) -> tuple[dict[str, FormatSizes], list[str]]:
    """Return the formats that `fit_gb` chooses among, and notices of those that this model can't take."""
    is_given = "format" in settings.model_fields_set
    tried = budget_formats(settings.runtime, settings.quantiser, model.layout.quantisation)
    names = settings.format if is_given else tried
    if settings.runtime == "vllm" and not model.layout.in_vllm and not is_given:
        raise WinnowError(
            f"runtime=vllm: vLLM lacks this model's architecture ({model.layout.model_type}). "
            "Set runtime=transformers or runtime=llama.cpp."
        )
    usable, notices = {}, []
    for name, sizes in predict_sizes(model, names, settings, pins).items():
        fault = sizes.fault
        if (
            not fault
            and settings.runtime not in sizes.runtimes
            and (not is_given or "runtime" in settings.model_fields_set)
        ):
            fault = _unloadable(settings, name, sizes)
        if fault and (is_given or len(names) == 1):
            raise WinnowError(fault)
        if fault:
            notices.append(f"fit_gb leaves out {name}: {fault}")
        else:
            usable[name] = sizes
    return usable, notices


def _unloadable(settings: Settings, name: str, sizes: FormatSizes) -> str:
    return f"runtime={settings.runtime} can't load this model in format={name}. Try runtime={sizes.runtimes[0]}."


def _spread(pruned: Sequence[Variant], room: int, methods: int) -> list[Variant]:
    """Return the variants of a few formats, spread evenly from the fewest experts removed to the most."""
    formats, count = list(dict.fromkeys(variant.format for variant in pruned)), max(1, room // methods)
    if len(formats) > count:
        formats = [formats[round(place * (len(formats) - 1) / max(1, count - 1))] for place in range(count)]
    return [variant for variant in pruned if variant.format in formats]


def _rounded_up(size: float) -> float:
    """Return the size to three digits, so that it works as a budget."""
    step = 10 ** (math.floor(math.log10(size)) - 2)
    return math.ceil(size / step) * step


def with_method(settings: Settings, layout: Layout) -> tuple[Settings, list[str]]:
    """Return the settings with the best method that the model and the data allow, and a notice if that is another."""
    if "method" in settings.model_fields_set:
        return settings, []
    obstacles = {ability: layout.unable[ability] for ability in ("reroute", "refit") if ability in layout.unable}
    if fault := refit_data_fault(settings):
        obstacles.setdefault("refit", fault.removesuffix("."))
    method = best_method(obstacles)
    notice = f"The method is {method}, since {BEST_METHOD} can't be used here: {'; '.join(obstacles.values())}."
    is_noticed = obstacles and (any(settings.ratio) or settings.has_budget)
    return settings.model_copy(update={"method": [method]}), [notice] if is_noticed else []
