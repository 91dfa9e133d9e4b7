"""The config keys. `config/config.yaml` says how to choose each value."""

import difflib
from collections.abc import Mapping
from functools import partial
from itertools import dropwhile
from typing import Annotated, Any, Literal, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    field_serializer,
    field_validator,
)

from winnow.data.sources.general_text import ALL_ROWS
from winnow.data.sources.spec import parse_spec
from winnow.errors import WinnowError
from winnow.evaluate.harness.options import ANY_TASK
from winnow.evaluate.servers.secrets import public_argument
from winnow.prune.methods.catalog import BEST_METHOD, REFIT
from winnow.quantise.formats import AUTO, FORMATS, SOURCE, budget_formats
from winnow.run.config.values import (
    ANY_SOURCE,
    RATIO_MEANING,
    AnyCase,
    ByTask,
    Count,
    Gigabytes,
    Listed,
    Names,
    NotAuto,
    Share,
    Spec,
    Text,
    TokenCount,
    Unique,
    Unset,
    Whole,
    as_mapping,
    auto_or_gigabytes,
    benchmark_names,
    by_source,
    checked_format,
    checked_method,
    checked_parts,
    checked_ratio,
    checked_server_command,
    checked_tensor_types,
    checked_tolerance,
    generation_by_task,
    none_if_default,
    other_text,
    runtime_name,
    sizes_or_none,
)

# The most that a key may be. These lie far above real use, and stop a slip of the finger before it costs hours.
LIMITS = {
    "seq_len": 2**20,
    "context": 2**24,
    "batch_size": 10**6,
    "probe_tokens": 10**8,
    "refit_tokens": 10**12,
    "limit": 10**9,
    "lm_eval_shots": 10**4,
    "max_new_tokens": 10**7,
    "samples": 10**4,
    "gpus_per_job": 1024,
    "shards": 1000,
    "batch_tokens": 10**8,
    "server_requests": 10**4,
    "server_timeout": 10**8,
}
MOST_SEQUENCES, MOST_TOKENS = 10**7, 10**10  # of one source

_GIGABYTES = TypeAdapter[float | None](Gigabytes | None, config=ConfigDict(allow_inf_nan=False))


class Generation(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True):
    """What may replace an lm-eval task's `generation_kwargs`, under lm-eval's names."""

    max_gen_toks: Annotated[Count, Field(le=LIMITS["max_new_tokens"])] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[Share, Field(gt=0, le=1)] | None = None
    until: Annotated[list[Text] | None, BeforeValidator(lambda stops: [stops] if isinstance(stops, str) else stops)] = (
        None
    )


class Settings(BaseModel):
    """Every config key, with its default. None stands for `auto` or for no value."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    model: Text
    revision: Annotated[str | None, Unset] = None
    trust_remote_code: bool = False
    chat_template: Annotated[str | None, BeforeValidator(none_if_default)] = None
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"

    dataset: Spec
    columns: Annotated[
        dict[str, Annotated[dict[str, str], AfterValidator(checked_parts)]], BeforeValidator(by_source)
    ] = {}
    text_rows: Annotated[Literal["line", "paragraph", "file"], AnyCase] = "line"
    max_download_gb: Gigabytes = 0.5
    add_general_text: bool = True
    batch_size: Count = 1
    seq_len: Annotated[Whole, Field(ge=2)] = 2048
    packing: bool = True
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 42
    decontaminate: Annotated[list[Literal["humaneval", "mbpp"]], Unique] | None = None
    probe_tokens: Annotated[Whole, Field(ge=64)] = 4096

    ratio: Annotated[list[Annotated[Share, AfterValidator(checked_ratio)]], Listed, Unique, Field(min_length=1)] = [
        0.25
    ]
    method: Annotated[list[Annotated[str, AfterValidator(checked_method)]], Listed, Unique, Field(min_length=1)] = [
        BEST_METHOD
    ]
    format: Annotated[list[Annotated[str, AfterValidator(checked_format)]], Listed, Unique, Field(min_length=1)] = [
        SOURCE.name
    ]
    fit_gb: Annotated[list[Gigabytes], BeforeValidator(sizes_or_none), Unique] = []
    vram_gb: Annotated[
        float | Literal["auto"] | None, PlainValidator(partial(auto_or_gigabytes, validate=_GIGABYTES.validate_python))
    ] = None
    ram_gb: Annotated[Gigabytes | None, Unset, NotAuto] = None
    context: Annotated[TokenCount | None, Unset] = None
    runtime: Annotated[Literal["vllm", "transformers", "llama.cpp", "mlx"], BeforeValidator(runtime_name)] = "vllm"
    quantiser: Annotated[Literal["winnow", "llama.cpp"], AnyCase] = "winnow"
    tensor_types: Annotated[dict[str, str], BeforeValidator(as_mapping), AfterValidator(checked_tensor_types)] = {}
    source_weights: Annotated[dict[str, Annotated[float, Field(ge=0, le=1e6)]], BeforeValidator(as_mapping)] = {}
    multiple_of: Count = 1
    protect: Annotated[Literal["none", "super", "outliers"], AnyCase] = "none"
    merge_keep_router: bool = False
    refit_tokens: Count = 262144
    mtp: Annotated[Literal["prune", "drop"], AnyCase] = "prune"

    fidelity: bool = True
    heldout: Annotated[Spec | None, Unset] = None
    off_calibration: Annotated[Spec | None, BeforeValidator(other_text)] = ALL_ROWS
    tolerance: Annotated[Share, AfterValidator(checked_tolerance)] = 0.05
    benchmarks: Annotated[list[Literal["humaneval", "mbpp", "smoke"]], Unique] | None = None
    benchmark_data: Annotated[str | None, Unset] = None
    limit: Annotated[Count | None, Unset] = None
    lm_eval_tasks: Names = []
    lm_eval_folder: Annotated[str | None, Unset] = None
    lm_eval_chat_template: Annotated[dict[str, bool], ByTask] = {}
    lm_eval_shots: Annotated[dict[str, Annotated[Whole, Field(ge=0)]], ByTask] = {}
    lm_eval_generation: Annotated[dict[str, Generation], BeforeValidator(generation_by_task)] = {}
    lm_eval_metric: Annotated[dict[str, Text], ByTask] = {}
    baseline: bool = True
    compare: Names = []

    prefill: Annotated[bool | None, Unset] = None
    thinking: bool = False
    max_new_tokens: Annotated[Count | None, Unset] = None
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[Share, Field(gt=0, le=1)] = 1.0
    samples: Count = 1
    server_command: Annotated[Annotated[str, AfterValidator(checked_server_command)] | None, Unset] = None

    results: Text = "results"
    device: Annotated[Annotated[str, Field(pattern=r"^[a-z]+(:\d+)?$")] | None, Unset] = None
    gpus_per_job: Annotated[Count | None, Unset] = None
    shards: Annotated[Count | None, Unset] = None
    batch_tokens: Annotated[Count | None, Unset] = None
    max_memory_gb: Annotated[Gigabytes | None, Unset] = None
    max_host_memory_gb: Annotated[Gigabytes | None, Unset] = None
    compile: Annotated[bool | None, Unset] = None
    save_seconds: Annotated[float, Field(ge=0)] = 60.0
    server_requests: Count = 64
    server_timeout: Annotated[float, Field(gt=0)] = 3600.0
    allow_unsandboxed: bool = False
    gguf_converter: Annotated[str | None, Unset] = None

    _read_benchmark_lists = field_validator("benchmarks", "decontaminate", mode="before")(benchmark_names)

    @property
    def names_memory(self) -> bool:
        return bool(self.vram_gb or self.ram_gb)

    @property
    def has_budget(self) -> bool:
        return bool(self.fit_gb) or self.names_memory

    @field_serializer("fit_gb")
    def _one_size_alone(self, sizes: list[float]) -> list[float] | float | None:
        return sizes if len(sizes) > 1 else next(iter(sizes), None)

    @field_validator("results")
    @classmethod
    def _has_no_wildcard(cls, folder: str) -> str:
        if "{" in folder or "}" in folder:
            raise ValueError("Snakemake reads braces as wildcards. Choose a path without them")
        return folder


HARNESS_OPTIONS = ("lm_eval_chat_template", "lm_eval_shots", "lm_eval_generation", "lm_eval_metric")  # each by task

# The machine settings, which are in no fingerprint: `results` and all that follow it.
MACHINE_KEYS = set(dropwhile(lambda key: key != "results", Settings.model_fields))

# The keys whose value is one text, whatever it looks like, and those whose value is a mapping.
TEXT_KEYS = {name for name, field in Settings.model_fields.items() if field.annotation in (str, str | None)} - {
    "dataset"
}
MAPPING_KEYS = {name for name, field in Settings.model_fields.items() if get_origin(field.annotation) is dict}


def load_settings(config: Mapping[str, Any]) -> Settings:
    """Validate Snakemake's `config`, reporting every fault at once."""
    try:
        settings = Settings.model_validate(dict(config))
    except ValidationError as error:
        raise WinnowError("\n".join(_explain(fault, config) for fault in error.errors())) from None
    if settings.has_budget and settings.format == [AUTO.name] and settings.runtime not in AUTO.container.runtimes:
        # The other runtimes have no type for each tensor, so the budget chooses among their formats.
        return load_settings({key: value for key, value in config.items() if key != "format"})
    _check_limits(settings, config)
    _check_source_names(settings, config)
    _check_task_names(settings, config)
    _check_generation(settings)
    _check_size(settings)
    _check_budget(settings, config)
    asks_for_refit = "method" in settings.model_fields_set and any(REFIT in method for method in settings.method)
    if asks_for_refit and (fault := refit_data_fault(settings)):
        raise WinnowError(fault)
    return settings


def _check_limits(settings: Settings, config: Mapping[str, Any]) -> None:
    for key, most in LIMITS.items():
        value = getattr(settings, key) or 0
        if max(value.values() if isinstance(value, dict) else [value]) > most:
            raise WinnowError(f"{key}={config[key]}: the limit is {most:,}. Lower it.")
    for key in ("dataset", "heldout", "off_calibration"):
        for source in parse_spec(spec) if (spec := getattr(settings, key)) not in (None, ALL_ROWS) else ():
            sequences = source.count * settings.batch_size
            if sequences > MOST_SEQUENCES or sequences * settings.seq_len > MOST_TOKENS:
                raise WinnowError(
                    f"{key}={spec}: {source.label} would give {sequences:,} sequences of {settings.seq_len:,} tokens, "
                    f"and the limit for a source is {MOST_SEQUENCES:,} sequences and {MOST_TOKENS:,} tokens. "
                    "Lower its count, batch_size or seq_len."
                )


def _check_source_names(settings: Settings, config: Mapping[str, Any]) -> None:
    labels = [source.label for source in parse_spec(settings.dataset)]
    specs = filter(None, (settings.heldout, settings.off_calibration))
    heldout = [source.label for spec in specs for source in parse_spec(spec)]
    if settings.off_calibration not in (None, ALL_ROWS) and not settings.fidelity:
        raise WinnowError(f"off_calibration={settings.off_calibration}: fidelity=false measures nothing. Unset one.")
    for key, known in (("source_weights", labels), ("columns", labels + heldout)):
        given = config.get(key)
        for name in getattr(settings, key):
            if name not in known and (key, name) != ("columns", ANY_SOURCE):
                raise WinnowError(f"{key}={given}: '{name}' is no source of this run. Name one of: {', '.join(known)}.")
    if not any(settings.source_weights.get(label, 1) for label in labels):
        raise WinnowError(f"source_weights={config['source_weights']}: that leaves no source. Raise one above 0.")


def _check_task_names(settings: Settings, config: Mapping[str, Any]) -> None:
    for key in HARNESS_OPTIONS:
        if unknown := [name for name in getattr(settings, key) if name not in (*settings.lm_eval_tasks, ANY_TASK)]:
            raise WinnowError(f"{key}={config[key]}: '{unknown[0]}' is not in lm_eval_tasks. Add it there.")


def _check_generation(settings: Settings) -> None:
    if settings.prefill and settings.thinking:
        raise WinnowError("prefill=true begins the answer, which leaves no room for thinking=true. Unset one of them.")
    if settings.prefill and settings.server_command:
        raise WinnowError("prefill=true: server_command requests chat completions, which have none. Unset one of them.")
    if settings.samples > 1 and not settings.temperature:
        raise WinnowError(f"samples={settings.samples}: at temperature=0 all would be the same. Try temperature=0.8.")


def _check_size(settings: Settings) -> None:
    if 0 in settings.ratio and settings.format == [SOURCE.name] and not settings.has_budget:
        raise WinnowError(f"ratio=0: {RATIO_MEANING}. Try 0.25, or name a `format` to remove bits alone.")
    if settings.runtime != "vllm" and not settings.has_budget and "format" not in settings.model_fields_set:
        raise WinnowError(
            f"runtime={settings.runtime} only says which formats fit_gb tries. Set fit_gb or `format` too."
        )
    is_named = "format" in settings.model_fields_set
    formats = settings.format if is_named else budget_formats(settings.runtime, settings.quantiser)
    is_allocated = any(FORMATS[name].is_allocated(settings.quantiser) for name in formats)
    if is_allocated and settings.refit_tokens < settings.seq_len:
        raise WinnowError(
            f"refit_tokens={settings.refit_tokens}: Winnow's quantiser needs a whole sequence. "
            f"Raise it to {settings.seq_len} or more."
        )
    if settings.tensor_types and not is_allocated:
        raise WinnowError(
            f"tensor_types={settings.tensor_types}: it applies to Winnow's own GGUF files. Keep quantiser=winnow, and "
            "set a `format` such as Q4_K_M, or fit_gb with runtime=llama.cpp."
        )
    if not settings.has_budget and (filling := [name for name in settings.format if FORMATS[name].fills_budget]):
        raise WinnowError(f"format={filling[0]} fills a budget. Set fit_gb, or name a `format` such as Q4_K_M.")


def _check_budget(settings: Settings, config: Mapping[str, Any]) -> None:
    named = [f"{key}={config[key]}" for key in ("fit_gb", "vram_gb", "ram_gb") if getattr(settings, key)]
    if settings.fit_gb and settings.names_memory:
        raise WinnowError(f"{named[0]} and {named[1]} both set the size. Unset one of them.")
    if settings.ram_gb and settings.runtime not in AUTO.container.runtimes:
        raise WinnowError(f"{named[-1]}: only llama.cpp keeps weights in host memory. Set runtime=llama.cpp.")
    if named and not settings.fidelity:
        raise WinnowError(f"{named[0]} chooses by answer KL, which fidelity=false leaves out. Unset one.")


def refit_data_fault(settings: Settings) -> str | None:
    """Return why the calibration data is too little for a refit, if it is."""
    need = f"{REFIT} needs two sequences, one to fit on and one to check the fit"
    counts = (source.count for source in parse_spec(settings.dataset) if settings.source_weights.get(source.label, 1))
    if sum(counts) * settings.batch_size < 2:
        return f"dataset={settings.dataset}: {need}. Raise the count."
    if settings.refit_tokens < 2 * settings.seq_len:
        return f"refit_tokens={settings.refit_tokens}: {need}. Raise it to {2 * settings.seq_len} or more."
    return None


def _explain(fault: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    key = str(fault["loc"][0])
    if fault["type"] == "invalid_key":
        return f"{fault['input']} is no key. The keys are: {', '.join(Settings.model_fields)}."
    if fault["type"] == "missing":
        return f"`{key}` is not set. Pass --config {key}=..., or set it in the config file."
    if fault["type"] == "extra_forbidden" and len(fault["loc"]) > 1:
        return f"{key}={config[key]}: '{fault['loc'][-1]}' is unknown. Use {', '.join(Generation.model_fields)}."
    if fault["type"] == "extra_forbidden":
        near = difflib.get_close_matches(key, Settings.model_fields, n=1, cutoff=0.7)
        remedy = f"Did you mean `{near[0]}`?" if near else f"The keys are: {', '.join(Settings.model_fields)}."
        return f"{key}={config[key]}: unknown key. {remedy}"
    if config[key] is None:
        return f"{key}=None: it has no value. Give it one, or leave the key out."
    given = public_argument(f"{key}={config[key]}")
    return f"{given}: {fault['msg'].removeprefix('Value error, ')}."
