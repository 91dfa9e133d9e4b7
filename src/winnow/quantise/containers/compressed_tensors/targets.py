"""Choose, from headers alone, the matrices to quantise, their stored names and their codecs."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from compressed_tensors import __version__ as library_version
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

from winnow.model.architecture import vllm
from winnow.model.architecture.config import Config
from winnow.model.architecture.layout import Shape
from winnow.model.architecture.split import ROW_PARALLEL, Split, planned_gpus
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.codecs.grid import GridCodec
from winnow.model.codecs.integers import INT8
from winnow.quantise.containers.base import Format
from winnow.quantise.containers.compressed_tensors import granite
from winnow.quantise.containers.compressed_tensors.mixed import Part, wide_parts
from winnow.quantise.containers.targets import Plain, Targets
from winnow.quantise.matrix import EXPERT_ROLES, Matrix

# The projections that both runtimes take quantised. Any other may be read as a plain tensor, as gates are.
_PROJECTION = re.compile(
    r"(?!.*index).*\.(([qkvo]|qkv|q_[ab]|kv_b|gate|up|gate_up|down)_proj|kv_a_proj_with_mqa|w[123]"
    r"|linear_attn\.(in_proj_(qkvz|qkv|z)|out_proj))"
)
_USUAL_EXPERT_NAMES = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}


class CompressedTargets(Targets):
    """Lists what a compressed-tensors checkpoint stores."""

    def __init__(self, stored: TensorMap, format: Format, gpus: int | None = None) -> None:
        """`gpus` is how many the checkpoint should split over, by default the most that its size is served on."""
        super().__init__(stored, format)
        architecture = stored.architecture
        is_granite = architecture.model_type == "granitemoe" and not architecture.text_config.attention_bias
        self._as_mixtral = granite.AsMixtral(architecture.text_config) if is_granite else None
        self._conversions = get_model_conversion_mapping(architecture.model)
        self._expected = architecture.model.state_dict()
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

    def spend(self, budget: int, sensitivities: Mapping[str, float]) -> None:
        self.widen(wide_parts(self, budget, sensitivities))

    def widen(self, parts: Sequence[Part]) -> None:
        """Give those parts 8 bits."""
        self._wide, codec = parts, INT8(self._codec.dtype, self._codec.group_size)
        for layer, matrices in self.matrices.items():
            matrices[:] = [replace(m, codec=codec) if Part(layer, m.is_routed) in parts else m for m in matrices]

    def record(self) -> dict[str, Any]:
        wide = {"layers_in_8_bits": self._wide_layers()} if self.format.fills_budget else {}
        scheme = {"preset": self.format.preset, "group_size": self._codec.group_size} | wide
        return {"scheme": scheme, "gpus": self.split.planned}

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
        config = self._unquantised_config()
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
        return self.format.make_codec(self.dtype, group_size)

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
        if len(faults) == len(self.format.container.runtimes):
            self._refuse(f"would load nowhere: transformers {faults['transformers']}, and vLLM {faults['vllm']}")
        return [runtime for runtime in self.format.container.runtimes if runtime not in faults]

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
        routers = {roles["router"].names[0] for roles in self.stored.experts.values()} if self._as_mixtral else set()
        for plain in self._untaken():
            name = f"{plain.source.partition('.router.')[0]}.gate.weight" if plain.source in routers else plain.source
            is_exact = math.log2(factor := self._factor(name)).is_integer()
            yield name, replace(plain, dtype=plain.dtype if is_exact else torch.float32, factor=factor)
