"""Change a layer's down projections before they are rounded, so that they take earlier errors out of the stream.

Each expert regresses the error that enters the layer on its own inner activations. A token's experts then all go for
the same error, so the size of their joint step comes from trying it on sequences that the regression has not seen. The
trial runs the real layer, and so allows for whatever scales or follows the experts.

Unlike the refit after pruning, this is one step, and all experts take it at once.
"""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from winnow.engine.batch import Batch
from winnow.engine.offload import Offloaded, Table
from winnow.engine.sweep import Step
from winnow.prune.refit.ridge import DAMPING
from winnow.quantise.hessians import RoutedInputs, capped, relative_weights

log = logging.getLogger(__name__)

_CHECKING = 1  # the sweep's source that sizes the step


def entering_errors(step: Step) -> Offloaded | None:
    """Return what the stream lacks of the original's before the layer [T, D], with zeros for the checking tokens.

    There are none before the first layer, and none that the experts could mend if they write a narrower stream.
    """
    architecture = step.runner.weights.architecture
    width = architecture.common_form("down", architecture.tensors["down"].meta(1)).shape[1]
    if not step.original or not step.index or step.batches[0].hidden.shape[-1] != width:
        return None
    errors = Table(step.runner.offload, sum(len(batch.real) for batch in step.batches))
    for batch, original in zip(step.batches, step.original.batches, strict=True):
        error = _bounded_errors(batch, original)
        errors.append(error.view(len(error), -1, width).mean(1) * (batch.source != _CHECKING))
    return errors.stored


def fitted_changes(
    step: Step, routed: RoutedInputs, errors: Offloaded, weights: Sequence[Tensor], batches: Sequence[range]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield for each batch of experts the estimate of its down projections' XᵀX, and their change [B, D, I].

    The original must have passed the layer.
    """
    runner, module = step.runner, step.runner.experts_of(step.layer)
    moved, estimates = module.down_proj.detach().clone(), []
    before, after = (tensor.mT if module.is_transposed else tensor for tensor in (module.down_proj, moved))
    for experts in batches:
        hessian = routed.hessians(experts, before.shape[2], module, errors)
        estimates.append(runner.offload.put(estimate := hessian.estimate()))
        after[experts.start : experts.stop] += hessian.regression(estimate).mT
        del hessian, estimate
    size = DAMPING * _best_step_size(step, moved, weights[_CHECKING])
    for experts in batches:
        these = slice(experts.start, experts.stop)
        yield estimates.pop(0).get().to(moved.device), (after[these].float() - before[these].float()).mul_(size)


def _best_step_size(step: Step, moved: Tensor, weights: Tensor) -> float:
    """Return how far to go towards the `moved` down projections, to leave the checking tokens the least error."""
    assert step.original
    still, tried, module = step.trial(), step.trial(), step.runner.experts_of(step.layer)
    still.advance(source=_CHECKING)
    kept, module.down_proj = module.down_proj, nn.Parameter(moved, requires_grad=False)
    tried.advance(source=_CHECKING)
    module.down_proj = kept
    sums = torch.zeros(2, 2, device=moved.device)
    for before, after, original in zip(still.batches, tried.batches, step.original.batches, strict=True):
        if before.source == _CHECKING:
            gaps = before.without_padding(after.hidden - before.hidden).flatten(1), _bounded_errors(before, original)
            scaled = (torch.stack(gaps).float() * relative_weights(original, weights).sqrt()[:, None]).flatten(1)
            sums += scaled @ scaled.T
    (effect, shared), (_, error) = sums.tolist()
    if not (shared > 0 and effect > 0):
        return 0
    log.info(
        "Layer %d: a step of %.3g would leave %.3g of the error",
        step.index,
        shared / effect,
        1 - shared**2 / effect / error,
    )
    return shared / effect


def _bounded_errors(batch: Batch, original: Batch) -> Tensor:
    """Return what each token's stream lacks of the original's, scaled down where that is far more than usual: [T, D].

    An attention sink's error can be hundreds of times the usual one, and harmless beside its huge stream. To mend
    it, its experts would change by more than their own size, which ruins them for text that calibration lacks.
    """
    errors = (original.hidden - batch.hidden).flatten(2)
    squares = errors.float().square().mean(2)
    shares = (capped(squares, batch.mask) / squares.clamp(min=1e-30)).sqrt()
    return batch.without_padding(errors * shares[..., None].to(errors.dtype))
