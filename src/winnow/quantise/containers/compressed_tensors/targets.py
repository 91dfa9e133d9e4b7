"""Choose, from headers alone, the matrices to quantise, their stored names and their codecs, and add up their size."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from compressed_tensors import __version__ as library_version
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

from winnow.errors import WinnowError
from winnow.model.architecture import vllm
from winnow.model.architecture.config import Config, sections
from winnow.model.architecture.layout import Shape
from winnow.model.architecture.split import ROW_PARALLEL, Split, planned_gpus
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.codecs.base import FLOATS
from winnow.model.codecs.grid import GridCodec
from winnow.model.codecs.integers import INT8
from winnow.model.tensors.names import DTYPES
from winnow.quantise.containers.compressed_tensors import granite
from winnow.quantise.formats import COMPRESSED_TENSORS, find_format
from winnow.quantise.matrix import EXPERT_ROLES, Matrix

# The projections that both runtimes take quantised. Any other may be read as a plain tensor, as gates are.
_PROJECTION = re.compile(
    r"(?!.*index).*\.(([qkvo]|qkv|q_[ab]|kv_b|gate|up|gate_up|down)_proj|kv_a_proj_with_mqa|w[123]"
    r"|linear_attn\.(in_proj_(qkvz|qkv|z)|out_proj))"
)
_CACHE_SCALE = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")
_USUAL_EXPERT_NAMES = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}


_ENTRY = len('"":{"dtype":"BF16","shape":[],"data_offsets":[,]},')
_FILE = len('12345678{"__metadata__":{"format":"pt"}}') + 8  # with its padding

_Tensor = tuple[str, torch.dtype, tuple[int, ...]]


@dataclass(frozen=True)
class Plain:
    """Describes a tensor that is stored unquantised."""

    source: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    factor: float
    is_routed: bool  # it shrinks with the number of experts


class Part(NamedTuple):
    """A layer's routed experts, which vLLM gives one scheme, or else all its other matrices."""

    layer: int
    is_routed: bool


class Targets:
    """Targets lists what a quantised checkpoint stores, and refuses a model that can't take the format."""

    def __init__(self, stored: TensorMap, format: str, gpus: int | None = None) -> None:
        """`gpus` is how many the checkpoint should split over, by default the most that its size is served on."""
        self.stored, self.format, architecture = stored, find_format(format, COMPRESSED_TENSORS), stored.architecture
        is_granite = architecture.model_type == "granitemoe" and not architecture.text_config.attention_bias
        self._as_mixtral = granite.AsMixtral(architecture.text_config) if is_granite else None
        self._conversions = get_model_conversion_mapping(architecture.model)
        self._expected = architecture.model.state_dict()
        if architecture.experts_module.is_transposed or not architecture.experts_module.is_concatenated:
            self._refuse("has its experts transposed or interleaved, which Winnow can't write as compressed-tensors")
        gpus = gpus or planned_gpus(sum(math.prod(packed.shape) for packed in stored.tensors.values()))
        self.split = self.format.split(Split.of(architecture, Shape.of(architecture.model)), gpus)
        self._codec = self._choose_codec()
        # By layer, those for multi-token prediction too.
        self.matrices = {layer: [self._routed(layer, role) for role in EXPERT_ROLES] for layer in stored.experts}
        for layer, matrix in self._with_all_that_is_fused(list(self._projections())):
            self.matrices.setdefault(layer, []).append(matrix)
        self.plain = dict(self._plain_tensors())
        self.runtimes = self._find_runtimes()
        self._wide: Sequence[Part] = ()

    def widen(self, parts: Sequence[Part]) -> None:
        """Give those parts 8 bits."""
        self._wide, codec = parts, INT8(self._codec.dtype, self._codec.group_size)
        for layer, matrices in self.matrices.items():
            matrices[:] = [replace(m, codec=codec) if Part(layer, m.is_routed) in parts else m for m in matrices]

    @property
    def scheme(self) -> Config:
        """The codec, as winnow.json records it."""
        wide = {"layers_in_8_bits": self._wide_layers()} if self.format.fills_budget else {}
        return {"preset": self.format.preset, "group_size": self._codec.group_size} | wide

    @property
    def ignored(self) -> list[str]:
        """Return the modules that might pass for quantised ones, by their stored names and by transformers'."""
        architecture = self.stored.architecture
        names = {name.removesuffix(".weight") for name, plain in self.plain.items() if len(plain.shape) == 2}
        linear = {name for name, module in architecture.model.named_modules() if isinstance(module, nn.Linear)}
        quantised = {
            f"{architecture.stack}.{layer}.{matrix.path}".removesuffix(".weight")
            for layer, matrices in self.matrices.items()
            for matrix in matrices
        }
        return sorted(names | (linear - quantised)) + ([vllm.TOWERS] if architecture.towers else [])

    def config(self) -> Config:
        """Return the quantised checkpoint's config.json."""
        config = dict(self.stored.architecture.config)
        if "text_config" in config:
            config["text_config"] = dict(config["text_config"])
        for section in sections(config):
            for key in ("quantization_config", "compression_config", "expert_dtype"):  # the original's format
                section.pop(key, None)
        groups: dict[str, Any] = {}
        for preset, targets in ((self.format.preset, ["Linear"]), ("W8A16", self._wide_patterns())):
            if targets:
                groups[f"group_{len(groups)}"] = scheme = preset_name_to_scheme(preset, targets)
                assert scheme.weights
                scheme.weights.group_size, scheme.format = self._codec.group_size, self.format.packing
        settings = QuantizationConfig(
            config_groups=groups,
            format=self.format.packing,
            quantization_status="compressed",
            ignore=self.ignored,
        ).model_dump(mode="json")
        config = self._as_mixtral.config(config) if self._as_mixtral else config
        return config | {"quantization_config": settings | {"version": library_version}}

    def _wide_layers(self) -> dict[str, list[int]]:
        kinds = {"experts": True, "dense": False}
        return {kind: [part.layer for part in self._wide if part.is_routed == kinds[kind]] for kind in kinds}

    def _wide_patterns(self) -> list[str]:
        """Return patterns, which vLLM tries before a class's name. It has its own names for the modules in a layer."""
        start = rf"re:(?!(.*\.)?mtp)(.*\.)?{self.stored.architecture.stack.rpartition('.')[2]}"
        ends = {"experts": r"(?=.*\bexperts\b).*", "dense": r"(?!.*\bexperts\b).*"}
        numbers = {kind: "|".join(map(str, layers)) for kind, layers in self._wide_layers().items() if layers}
        return [rf"{start}\.({layers})\.{ends[kind]}" for kind, layers in numbers.items()]

    def _refuse(self, reason: str, remedy: str = "Choose a llama.cpp type, or format=source") -> NoReturn:
        raise WinnowError(
            f"format={self.format.name}: this model ({self.stored.architecture.model_type}) {reason}. {remedy}."
        )

    def _factor(self, name: str) -> float:
        return self._as_mixtral.factor(name) if self._as_mixtral else 1.0

    def _loaded_as(self, name: str) -> tuple[str, Any]:
        """Return the class's tensor into which transformers loads a stored one, and its converter's pattern if any."""
        converters = [step for step in self._conversions if isinstance(step, WeightConverter)]
        renamings = [step for step in self._conversions if not isinstance(step, WeightConverter)]
        prefix = self.stored.architecture.model.base_model_prefix
        return rename_source_key(name, renamings, converters, prefix, self._expected)

    def _routed(self, layer: int, role: str) -> Matrix:
        architecture, stored = self.stored.architecture, self.stored.experts[layer][role]
        if self._as_mixtral:
            start = stored.names[0].partition(".block_sparse_moe.")[0]
            modules = tuple(f"{start}.block_sparse_moe.experts.0.{leaf}" for leaf in granite.EXPERT_NAMES[role])
        elif stored.is_separate:
            modules = tuple(name.removesuffix(".weight") for name in stored.names)
        else:
            start = re.split(r"\.(experts|(in|out)put_linear)\.", stored.names[0])[0]
            modules = tuple(f"{start}.experts.0.{leaf}" for leaf in _USUAL_EXPERT_NAMES[role])
        rows, columns = architecture.common_form(role, stored.tensor.meta(1)).shape[1:]
        shape = (rows // len(modules), columns)
        return Matrix(role, stored.tensor.name, modules, shape, self._factor(f"{modules[0]}.weight"), self._codec)

    def _choose_codec(self) -> GridCodec:
        widths, group_size = self.split.expert_widths, self.split.group_size
        if math.gcd(*widths) % group_size:
            widest = f"has experts whose inputs are {widths[0]} and {widths[1]} wide"
            self._refuse(f"{widest}, and groups of {group_size} must divide both", "Choose format=fp8")
        headers = [self.stored.headers[name] for name, packed in self.stored.tensors.items() if not packed.codec]
        largest = max((header for header in headers if header.dtype in FLOATS), key=lambda h: math.prod(h.shape))
        return self.format.make_codec(getattr(torch, DTYPES[largest.dtype][0]), group_size)

    def _find_runtimes(self) -> list[str]:
        """Return the runtimes that load every tensor, and decode it as Winnow does."""
        architecture, first = self.stored.architecture, self.stored.architecture.moe_layers[0]
        faults = {} if vllm.has_architecture(architecture.config) else {"vllm": "lacks its architecture"}
        takes_single_experts = bool(self._as_mixtral) or all(
            self._loaded_as(f"{module}.weight")[0] == f"{architecture.stack}.{first}.{matrix.path}"
            for matrix in self.matrices[first]
            if matrix.is_routed
            for module in matrix.modules
        )
        is_packed = "weight" not in self._codec.stored(*self.matrices[first][0].shape)
        if not takes_single_experts:
            faults["transformers"] = "takes its experts only fused and unquantised"
            if vllm.family(architecture.model_type) not in vllm.SINGLE_EXPERTS:
                faults.setdefault("vllm", "is not known to take its experts one by one")
        elif self.format.fills_budget:
            faults["transformers"] = "takes one scheme for the experts of all layers"
        elif self.format.has_global_scale:
            faults["transformers"] = "ignores the global scales of its experts"
        elif is_packed and any(str(self._loaded_as(name)[1]).endswith(".weight") for name in self.plain):
            faults["transformers"] = "takes every weight that it converts for a packed one"
        if self.split.group_size < (least := self.format.least_served_group):
            faults.setdefault("vllm", f"needs groups of {least} or more, which don't divide its experts' widths")
        if len(faults) == len(COMPRESSED_TENSORS.runtimes):
            self._refuse(f"would load nowhere: transformers {faults['transformers']}, and vLLM {faults['vllm']}")
        return [runtime for runtime in COMPRESSED_TENSORS.runtimes if runtime not in faults]

    def _projections(self) -> Iterator[tuple[int, Matrix]]:
        """Yield the decoder's attention and dense projections, each with its layer."""
        architecture = self.stored.architecture
        in_layer = re.compile(rf"{re.escape(architecture.stack)}\.(\d+)\.(.+)")
        for name, packed in self.stored.tensors.items():
            module = name.removesuffix(".weight")
            if len(packed.shape) != 2 or ".experts." in name or not _PROJECTION.fullmatch(module):
                continue
            target, converted = self._loaded_as(name)
            place = in_layer.fullmatch(target) if target in self._expected and not converted else None
            if not place or place[2].startswith(f"{architecture.router_path}."):
                continue
            is_linear = type(architecture.model.get_submodule(target.removesuffix(".weight"))) is nn.Linear
            keeps_scale = self._loaded_as(f"{name}_scale")[0] == f"{target}_scale"
            is_split, columns = ROW_PARALLEL.fullmatch(target), packed.shape[1]
            has_groups = self.split.quantises(columns) if is_split else columns % self.split.group_size == 0
            is_read_plain = vllm.family(architecture.model_type) in vllm.PLAIN_ATTENTION and ".self_attn." in name
            if is_linear and keeps_scale and has_groups and not is_read_plain:
                yield (
                    int(place[1]),
                    Matrix(name, place[2], (module,), (*packed.shape,), self._factor(name), self._codec),
                )

    def _with_all_that_is_fused(self, projections: list[tuple[int, Matrix]]) -> Iterator[tuple[int, Matrix]]:
        """Yield the projections, except those that vLLM joins to a matrix that stays unquantised."""
        plain = self.stored.tensors.keys() - {matrix.source for _, matrix in projections}
        for layer, matrix in projections:
            block, _, leaf = matrix.modules[0].rpartition(".")
            if plain.isdisjoint(f"{block}.{other}.weight" for fused in vllm.FUSED if leaf in fused for other in fused):
                yield layer, matrix

    def _plain_tensors(self) -> Iterator[tuple[str, Plain]]:
        stored, count = self.stored, self.stored.architecture.experts
        taken = {matrix.source for matrices in self.matrices.values() for matrix in matrices}
        for roles in stored.experts.values():
            taken.update(name for role in EXPERT_ROLES for name in roles[role].views(roles[role].tensor.meta(count)))
        routed = {name for layer in stored.experts for name in stored.expert_names(layer)}
        routers = {roles["router"].names[0] for roles in stored.experts.values()} if self._as_mixtral else set()
        for source, packed in stored.tensors.items():
            if source in taken or _CACHE_SCALE.search(source):
                continue
            name = f"{source.partition('.router.')[0]}.gate.weight" if source in routers else source
            dtype = self._codec.dtype if packed.codec else getattr(torch, DTYPES[stored.headers[source].dtype][0])
            is_exact = math.log2(factor := self._factor(name)).is_integer()
            yield name, Plain(source, dtype if is_exact else torch.float32, packed.shape, factor, source in routed)


def predicted_bytes(targets: Targets, experts: int, keeps_mtp: bool = True) -> int:
    """Return the size of the weights files with `experts` in each layer."""
    tensor_map, total = targets.stored, 0.0
    for layer, matrices in targets.matrices.items():
        if keeps_mtp or layer not in tensor_map.mtp_layers:
            total += _file_bytes(
                [
                    ((name, dtype, shape), experts if matrix.is_routed else 1)
                    for matrix in matrices
                    for name, (dtype, shape) in matrix.stored(experts - 1).items()
                ]
            )
    share = experts / tensor_map.architecture.experts
    kept = [(name, plain) for name, plain in targets.plain.items() if keeps_mtp or name not in tensor_map.mtp_names]
    plain = [((name, plain.dtype, plain.shape), share if plain.is_routed else 1) for name, plain in kept]
    return math.ceil(total + _file_bytes(plain))


def _file_bytes(tensors: list[tuple[_Tensor, float]]) -> float:
    """Return the size of a safetensors file that holds each tensor so many times."""
    data = sum(math.prod(shape) * dtype.itemsize * times for (_, dtype, shape), times in tensors)
    offsets = 2 * len(str(int(data)))
    header = sum(
        (_ENTRY + len(name) + len(",".join(map(str, shape))) + offsets) * max(1, times)
        for (name, _, shape), times in tensors
    )
    return _FILE + header + data
