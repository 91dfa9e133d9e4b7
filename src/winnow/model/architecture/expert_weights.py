"""Define one form, for every architecture, of a layer's tensors that have an expert axis.

The expert axis comes first. With E experts of width I on inputs of width D, and P = 2 for gated experts (gate rows,
then up rows) or else 1, the roles are

    gate_up [E, P·I, D], down [E, D, I], router [E, D]

and, where the model has them,

    gate_up_bias [E, P·I], down_bias [E, D], router_bias [E], selection_bias [E], expert_scale [E]

Any other tensor goes by its name in the layer. A whole hash-routed layer also has `hash_table` [vocabulary, K].
"""

from torch import Tensor

ExpertWeights = dict[str, Tensor]
