"""Rewrite the table by which a hash-routed layer, as in DeepSeek-V4, sends each token id to its K experts."""

import torch
from torch import Tensor

from winnow.prune.checkpoint.plan import LayerPlan


def smaller_table(table: Tensor, plan: LayerPlan, experts: int) -> Tensor:
    """Return the table, [vocabulary, K], in the survivors' new numbers.

    A survivor keeps its places. A removed expert's place goes to the first of its substitutes that the row lacks,
    since an expert that a row names twice would count double, and crashes llama.cpp on CUDA.
    """
    ids, top_k = table.long().clone(), table.shape[1]
    new_numbers = torch.full((experts,), -1).index_put_((torch.tensor(plan.keep),), torch.arange(len(plan.keep)))
    substitutes = torch.zeros(experts, top_k, dtype=torch.long)
    for expert in set(range(experts)) - set(plan.keep):
        substitutes[expert] = torch.tensor((plan.substitutes or {})[expert])
    for place in range(top_k):
        rows = (new_numbers[ids[:, place]] < 0).nonzero()[:, 0]
        choices = substitutes[ids[rows, place]]
        is_free = (choices[:, :, None] != ids[rows, None, :]).all(2)  # one is, since the row has K - 1 other places
        ids[rows, place] = choices.gather(1, is_free.byte().argmax(1, keepdim=True))[:, 0]
    return new_numbers[ids].to(table.dtype)
