"""Derive a model's layout from its config and tensor headers."""

import math

from torch import Tensor

from winnow.errors import WinnowError
from winnow.model.architecture import vllm
from winnow.model.architecture.config import sections, without_mtp
from winnow.model.architecture.derive import Architecture
from winnow.model.architecture.families import MTP_KEYS
from winnow.model.architecture.layout import Ability, Layout, Parts, Routing, Shape
from winnow.model.architecture.router_fit import fit_routing
from winnow.model.architecture.split import Split
from winnow.model.architecture.stock import head_path
from winnow.model.checkpoint.expert_entries import check_entries
from winnow.model.checkpoint.headers import CONFIG
from winnow.model.checkpoint.quantised import ACTIVATION_SCALES
from winnow.model.checkpoint.tensor_map import TensorMap
from winnow.model.codecs.fp8 import FP8
from winnow.model.tensors.names import DTYPES


def read_layout(stored: TensorMap) -> Layout:
    """Return the layout of a checkpoint, without reading any weights."""
    architecture = stored.architecture
    check_entries(architecture.config, CONFIG, architecture.experts)
    routing = fit_routing(architecture)
    sizes = {name: math.prod(packed.shape) for name, packed in stored.tensors.items()}
    plain = (name for name, packed in stored.tensors.items() if not packed.codec)
    floats = (name for name in plain if stored.headers[name].dtype in ("F32", "BF16", "F16"))
    routed = {name for layer in stored.experts for name in stored.expert_names(layer)}
    declares_mtp = any(section.get(key) for section in sections(architecture.config) for key in MTP_KEYS)
    shape = Shape.of(architecture.model, routing.top_k)
    return Layout(
        model_type=architecture.model_type,
        experts=architecture.experts,
        routing=routing,
        depth=architecture.depth,
        width=architecture.text_config.hidden_size,
        vocabulary=architecture.text_config.vocab_size,
        moe_layers=architecture.moe_layers,
        mtp_layers=stored.mtp_layers,
        has_mtp=bool(stored.mtp_names or declares_mtp or default_mtp_key(stored)),
        quantisation=stored.format,
        dtype=DTYPES[stored.headers[max(floats, key=sizes.__getitem__)].dtype][0],
        parameters=sum(sizes.values()),
        size_bytes=sum(header.size_bytes for header in stored.headers.values()),
        expert_bytes=sum(stored.headers[part].size_bytes for name in routed for part in stored.tensors[name].stored)
        // architecture.experts,
        unable=_inabilities(stored, routing),
        has_towers=bool(architecture.towers),
        in_vllm=vllm.has_architecture(architecture.config),
        shape=shape,
        split=Split.of(architecture, shape),
        parts=_parts(stored, max(sizes[name] for name in routed)),
    )


def default_mtp_key(stored: TensorMap) -> str | None:
    """Return the field by which the class assumes a multi-token-prediction layer, if it does."""
    return next((key for key in MTP_KEYS if getattr(stored.architecture.text_config, key, None)), None)


def check_mtp_can_be_dropped(stored: TensorMap) -> None:
    """Refuse a model whose class builds anything else differently once its config has no multi-token prediction."""
    whole = stored.architecture
    dropped = Architecture(without_mtp(whole.config, default_mtp_key(stored)), whole.code_folder, whole.text_only)
    if lost := whole.model.state_dict().keys() - dropped.model.state_dict().keys():
        raise WinnowError(
            f"mtp=drop: without multi-token prediction in its config, {whole.model_type} would not use {min(lost)}. "
            "Set mtp=prune."
        )


def _parts(stored: TensorMap, largest_tensor: int) -> Parts:
    architecture, model = stored.architecture, stored.architecture.model
    layers = [sum(map(Tensor.numel, layer.parameters())) for layer in model.get_submodule(architecture.stack)]
    head = model.get_submodule(head_path(model)).weight
    head_size = 0 if head is model.get_input_embeddings().weight else head.numel()
    text_size = sum(tensor.numel() for name, tensor in model.named_parameters() if not architecture.is_in_tower(name))
    return Parts(
        layers=sum(layers),
        largest_layer=max(layers),
        expert=sum(tensor.meta(1).numel() for tensor in architecture.tensors.values()),
        head=head_size,
        embeddings=text_size - sum(layers) - head_size,
        largest_tensor=largest_tensor,
    )


def _inabilities(stored: TensorMap, routing: Routing) -> dict[Ability, str]:
    unable: dict[Ability, str] = {}
    if routing.hash_layers:
        unable["reroute"] = "its hash-routed layers choose experts by token id, and have no next choice"
    elif routing.scoring == "other":
        unable["reroute"] = "its router follows no formula that Winnow has"
    if getattr(stored.architecture.experts_module, "has_post_expert_norm", False):
        unable["refit"] = "a norm inside each expert follows the matrix that would be fitted"
    return unable | _unwritable(stored)


def _unwritable(stored: TensorMap) -> dict[Ability, str]:
    """Return the abilities whose new weights the experts' format can't take. Other matrices are only copied."""
    remedy = "start from the unquantised model"
    matrices = [stored.tensors[name] for layer in stored.architecture.moe_layers for name in stored.expert_names(layer)]
    if names := {packed.codec.name for packed in matrices if packed.codec and not isinstance(packed.codec, FP8)}:
        reason = f"its experts are in {min(names)}, and Winnow rounds new weights only to an original's FP8; {remedy}"
        return {"merge": reason, "refit": reason}
    if any(set(packed.shared) & set(packed.parts) for packed in matrices):
        reason = f"all the experts of a layer share one FP8 scale, which new weights might exceed; {remedy}"
        return {"merge": reason, "refit": reason}
    # A refit changes only the down projections, so what each matrix takes in has the range that it had.
    if any(name.endswith(ACTIVATION_SCALES) for packed in matrices for name in packed.attached):
        return {"merge": f"its experts' activation scales were calibrated, and would not fit merged ones; {remedy}"}
    return {}
