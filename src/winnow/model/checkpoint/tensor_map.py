"""Map a checkpoint's stored tensors to those of the stock class, using transformers' weight conversions."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import MergeModulelist, WeightConverter, dot_natural_key, rename_source_key

from winnow.errors import ModelFault, Unsupported
from winnow.model.architecture.config import mtp_depth
from winnow.model.architecture.derive import Architecture
from winnow.model.checkpoint.headers import Header
from winnow.model.checkpoint.quantised import QUANTISED_TYPES, find_codecs, group_tensors
from winnow.model.checkpoint.stored_experts import StoredExperts, linear_expert_converters, mlx_converters
from winnow.model.codecs.integers import GPTQ
from winnow.model.codecs.mlx import Affine

_LAYER = re.compile(r".*?\.\d+\.")  # up to the first number in a name
_MTP = re.compile(r"(^|[._])(mtp|nextn)([._]|$)")
# What a decoder layer may store for other runtimes: rotary frequencies, and the scales of a quantised cache.
_UNUSED = (r"\.inv_freq$", r"\.(q|k|v|kv|prob)_(scale|zero_point)$")


@dataclass
class _Sources:
    converter: Any
    by_pattern: dict[str, list[str]] = field(default_factory=dict)

    def add(self, pattern: str, name: str) -> None:
        self.by_pattern.setdefault(pattern, []).append(name)
        if self.converter:  # parts are joined in the converter's order
            order = self.converter.source_patterns
            self.by_pattern = {key: self.by_pattern[key] for key in order if key in self.by_pattern}

    @property
    def names(self) -> list[str]:
        return [name for names in self.by_pattern.values() for name in names]


class TensorMap:
    """A TensorMap says which stored tensors make each tensor of the stock class.

    It refuses a checkpoint whose tensors don't fit its config, or in which a tensor with an expert axis would be left
    unpruned.
    """

    def __init__(self, architecture: Architecture, headers: Mapping[str, Header]) -> None:
        self.architecture, self.headers = architecture, headers
        self.tensors = group_tensors(headers, find_codecs(architecture.config))
        names = sorted({packed.codec.name for packed in self.tensors.values() if packed.codec})
        self.format = " and ".join(names) or None  # None if no tensor is quantised
        self.is_mlx = self.format == Affine.name
        self._expected = architecture.model.state_dict()
        conversions = get_model_conversion_mapping(architecture.model)
        self._converters = [step for step in conversions if isinstance(step, WeightConverter)]
        self._renamings = [step for step in conversions if not isinstance(step, WeightConverter)]
        joins_experts = any(isinstance(op, MergeModulelist) for step in self._converters for op in step.operations)
        # Where this is true, `from_pretrained` would not find experts that are stored one by one.
        self.adds_converters = bool(self.format) and not joins_experts
        self._converters += linear_expert_converters(architecture) if self.adds_converters else []
        self._converters += mlx_converters() if self.is_mlx else []

        self._sources, unknown = self._match({name: name for name in self.tensors})
        unknown -= self._attach_spare_biases(unknown)
        # By layer, those for multi-token prediction too, then by role.
        self.experts = {layer: self._take_experts(self._sources, layer) for layer in architecture.moe_layers}
        self.mtp_names = {name for name in unknown if self._is_mtp(name)}
        self.mtp_layers = self._add_mtp_layers()
        self._check_leftovers(unknown)
        self._check_other_tensors()

    def expert_names(self, layer: int) -> set[str]:
        """Return the unquantised names of a layer's stored tensors that hold experts or their router."""
        count = self.architecture.experts
        return {name for stored in self.experts[layer].values() for name in stored.views(stored.tensor.meta(count))}

    def source_names(self, wanted: Callable[[str], bool]) -> list[str]:
        """Return the names of the stored tensors that `convert` would read."""
        return [name for target, sources in self._sources.items() if wanted(target) for name in sources.names]

    def is_quantised(self, target: str) -> bool:
        """Return whether one of the class's tensors without an expert axis is stored quantised."""
        return target in self._sources and self.tensors[self._sources[target].names[0]].codec is not None

    def hash_table_name(self, layer: int) -> str:
        """Return the stored name of a hash-routed layer's table."""
        return self._sources[f"{self.architecture.stack}.{layer}.{self.architecture.hash_tables[layer]}"].names[0]

    def convert(self, wanted: Callable[[str], bool], read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield the class's tensors that have no expert axis, by their names in the model."""
        model = self.architecture.model
        for target, sources in self._sources.items():
            if not wanted(target):
                continue
            if sources.converter is None:
                yield target, read(sources.names[0])
                continue
            converter = copy.deepcopy(sources.converter)
            for pattern, names in sources.by_pattern.items():
                for name in names:
                    converter.add_tensor(target, name, pattern, read(name))
            for name, tensor in converter.convert(target, model=model, config=model.config).items():
                yield name, tensor[0] if isinstance(tensor, list) else tensor

    def _match(self, read_as: Mapping[str, str]) -> tuple[dict[str, _Sources], set[str]]:
        """Return the sources of each of the class's tensors, and the stored names that `from_pretrained` ignores."""
        sources: dict[str, _Sources] = {}
        unknown = set()
        by_pattern = {pattern: converter for converter in self._converters for pattern in converter.source_patterns}
        prefix = self.architecture.model.base_model_prefix
        for name in sorted(read_as, key=dot_natural_key):
            key = read_as[name]
            target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._expected)
            if target not in self._expected and key in self._expected:
                target, pattern = key, None
            if target in self._expected:
                sources.setdefault(target, _Sources(by_pattern.get(pattern))).add(pattern or "", name)
            else:
                unknown.add(name)
        return sources, unknown

    def _attach_spare_biases(self, unknown: set[str]) -> set[str]:
        """Keep with its matrix, and return, each bias of zeros that AutoGPTQ gave to a module that has none."""
        biases = set()
        for name, packed in list(self.tensors.items()):
            if isinstance(packed.codec, GPTQ) and (bias := name.removesuffix("weight") + "bias") in unknown:
                self.tensors[name] = replace(packed, attached=(*packed.attached, bias))
                del self.tensors[bias]
                biases.add(bias)
        return biases

    def _take_experts(self, sources: dict[str, _Sources], layer: int) -> dict[str, StoredExperts]:
        architecture, by_role = self.architecture, {}
        for role, tensor in architecture.tensors_of(layer).items():
            target = f"{architecture.stack}.{layer}.{tensor.name}"
            if (found := sources.pop(target, None)) is None:
                self._refuse(target, "is missing")
            stored = by_role[role] = StoredExperts.of(tensor, found.by_pattern, found.converter, self.tensors)
            views = stored.views(tensor.meta(architecture.experts))
            for name in sorted(views.keys() ^ set(found.names)):
                self._refuse(name, "is missing" if name in views else "is unexpected")
            for name, view in views.items():
                self._check(name, self.tensors[name].shape, view.shape)
                can_slice = stored.is_separate or (view.ndim == 3 and stored.axis == 0)
                if self.tensors[name].codec and not can_slice and not self.is_mlx:  # which is only ever run
                    raise Unsupported(f"{name} is quantised across experts, so it can't be cut. See docs/models.md.")
        return by_role

    def _stored_layer(self, layer: int) -> str:
        return _layer_of(self.experts[layer]["router"].names[0])

    def _place_in_stack(self, name: str) -> int | None:
        stack = self._stored_layer(self.architecture.moe_layers[0]).rsplit(".", 2)[0]
        found = re.match(rf"{re.escape(stack)}\.(\d+)\.", name)
        return int(found[1]) if found else None

    def _is_mtp(self, name: str) -> bool:
        """Return whether a stored tensor belongs to multi-token prediction."""
        depth, most = self.architecture.depth, mtp_depth(self.architecture.config)
        return bool(_MTP.search(name)) or self._place_in_stack(name) in range(depth, depth + most)

    def _add_mtp_layers(self) -> list[int]:
        """Add the experts of the multi-token prediction layers, and return those layers' indices.

        The class has no such layers, so each is read as if it were one of the decoder's MoE layers.
        """
        architecture, first = self.architecture, self.architecture.typical_index
        router = self.experts[first]["router"].names[0].removeprefix(self._stored_layer(first))
        prefixes = [name.removesuffix(router) for name in self.mtp_names if name.endswith(f".{router}")]
        for layer, prefix in enumerate(sorted(prefixes, key=dot_natural_key), architecture.depth):
            names = (name for name in self.mtp_names if name.startswith(prefix))
            sources, _ = self._match({name: self._stored_layer(first) + name.removeprefix(prefix) for name in names})
            self.experts[layer] = self._take_experts(sources, first)
        return list(range(architecture.depth, architecture.depth + len(prefixes)))

    def _check_leftovers(self, unknown: set[str]) -> None:
        cut = {name for layer in self.mtp_layers for name in self.expert_names(layer)}
        routers = tuple(roles["router"].names[0].rpartition(".")[0] + "." for roles in self.experts.values())
        unused = re.compile("|".join([*_UNUSED, *(self.architecture.model._keys_to_ignore_on_load_unexpected or ())]))
        for name in sorted(unknown - cut):
            # Without it, the class would compute something other than the model does.
            is_needed = not (name in self.mtp_names or self._place_in_stack(name) is None or unused.search(name))
            if is_needed or ".experts." in name or name.startswith(routers):
                self._refuse(name, "is unexpected")
        for name, packed in self.tensors.items():
            if not packed.codec and name not in unknown and self.headers[name].dtype in QUANTISED_TYPES:
                self._refuse(name, f"is {self.headers[name].dtype} with no scales")

    def _check_other_tensors(self) -> None:
        architecture, model = self.architecture, self.architecture.model
        is_text = lambda name: not architecture.is_in_tower(name)  # noqa: E731
        found = dict(self.convert(is_text, lambda name: torch.empty(self.tensors[name].shape, device="meta")))
        of_experts = {f"{architecture.stack}.{n}.{t.name}" for n in self.experts for t in architecture.tensors.values()}
        for name, expected in self._expected.items():
            if name in found:
                self._check(name, tuple(found[name].shape), expected.shape)
            elif is_text(name) and name not in of_experts and model.all_tied_weights_keys.get(name) not in found:
                self._refuse(name, "is missing")

    def _check(self, name: str, shape: tuple[int, ...], expected: torch.Size) -> None:
        if shape != expected:
            self._refuse(name, f"has the shape {list(shape)} in place of {list(expected)}")

    def _refuse(self, name: str, fault: str) -> NoReturn:
        architecture = self.architecture
        raise ModelFault(
            f"{name} {fault}, for a {architecture.model_type} model with {architecture.experts} experts. "
            "Check that config.json belongs to these weights."
        )


def _layer_of(name: str) -> str:
    return (_LAYER.findall(name) or [""])[0]
