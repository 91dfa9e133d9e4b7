"""Check a written checkpoint against its own config, from headers alone."""

from pathlib import Path

import torch

from winnow.checkpoint.plan import Plan
from winnow.errors import WinnowError
from winnow.models.families import LAYERS
from winnow.models.layout import Layout
from winnow.models.runner import build_empty_model
from winnow.models.weights import Weights


def verify_checkpoint(folder: Path, source: Weights, plan: Plan) -> Layout:
    """Every tensor must have the shape that transformers' class expects under the new config."""
    written = Weights(folder)  # refuses missing and surplus experts
    layout = written.layout
    if (layout.experts, layout.moe_layers) != (plan.experts, source.layout.moe_layers):
        raise WinnowError(f"{folder} does not have the layers and experts of its plan. Please report this.")
    shapes = {name: header.shape for name, header in written.headers.items()}
    for layer in layout.moe_layers:
        for role, tensor in layout.family.tensors.items():
            parts = [shapes[name] for name in layout.names(layer, role)]
            joined = (layout.experts, sum(part[0] for part in parts), *parts[0][1:])
            shapes[f"{LAYERS}.{layer}.{tensor.loaded}"] = parts[0] if layout.is_fused(role) else joined
    model = build_empty_model(written, torch.float32)
    tied = model._tied_weights_keys if model.config.tie_word_embeddings else ()
    for name, expected in model.state_dict().items():
        if shapes.get(name) != expected.shape and name not in tied:
            raise WinnowError(
                f"{name} would be written as {shapes.get(name)}, but the config implies {tuple(expected.shape)}. "
                f"Check that {source.folder} loads in transformers."
            )
    return layout
