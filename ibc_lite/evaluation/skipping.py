"""Skip the heads and MLPs whose gates are all closed, since their outputs are discarded.

A small circuit uses few heads, whose queries, keys and values are a quarter of the model's
arithmetic. A circuit of edges may also omit MLPs, which are two thirds of it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.graph import Graph, Level
from ibc_lite.hooks import TokenGates, gated_logits
from ibc_lite.model.forward import get_device, record
from ibc_lite.model.freezing import override_forward
from ibc_lite.model.kv_cache import supports_prefix_cache
from ibc_lite.model.probing import Probe, cache_probe


def supports_skipping(model: TransformerBridge) -> bool:
    """Return whether skipping is exact, and faster. A GPU's time depends little on the heads."""
    is_cpu = get_device(model).type == "cpu"
    # The prefix cache requires the same: no user hooks, and no keys that layers share.
    return is_cpu and supports_prefix_cache(model) and _is_skipping_exact(model)


@cache_probe
def _is_skipping_exact(probe: Probe) -> bool:
    """Return whether the open heads are independent of the closed ones, unlike in OLMo 2."""
    model = probe.model
    gates = torch.ones(probe.graph.n_layers, probe.graph.n_heads)
    gates[:, : probe.graph.n_heads // 2] = 0
    token_gates = torch.ones(len(probe.graph.sources), *probe.corrupted.shape)
    token_gates[-1] = 0  # The last MLP.
    try:
        # The prompt is ablated with its own activations, so the gates must not change its logits.
        ablation_values = record(model, probe.corrupted, "edge")
        with skip_closed_components(model, "node", gates, token_gates):
            logits = gated_logits(
                model, probe.corrupted, ablation_values, "node", gates, token_gates
            )
    except Exception:  # The model's modules have other names or shapes than GPT-2's.
        return False
    return probe.matches_corrupted(logits)


@contextmanager
def skip_closed_components(
    model: TransformerBridge, level: Level, gates: Tensor, token_gates: TokenGates | None
) -> Iterator[None]:
    """Make the closed components compute on zeros, for one pass without gradients.

    Args:
        model: A model for which `supports_skipping` holds.
        level: The level of `gates`.
        gates: The pass's gates, as in `gated_logits`.
        token_gates: The pass's token gates, if any.
    """
    graph = Graph.get_cached(model)
    is_open = _find_open_sources(graph, level, gates)
    if token_gates is not None:
        is_open &= token_gates.flatten(1).any(dim=1)
    # The sources are the embedding, and then each layer's heads and MLP.
    is_open = is_open[1:].view(graph.n_layers, graph.n_heads + 1)
    with ExitStack() as stack:
        for layer, block in enumerate(model.blocks):
            is_head_open = is_open[layer, :-1]
            if not is_head_open.all():
                for port in "qkv":
                    linear = getattr(block.attn, port).original_component
                    forward = partial(_project_open_heads, linear, is_head_open, model.cfg.d_head)
                    stack.enter_context(override_forward(linear, forward))
            if not is_open[layer, -1]:
                mlp = block.mlp.original_component
                stack.enter_context(override_forward(mlp, torch.zeros_like))
        yield


def _find_open_sources(graph: Graph, level: Level, gates: Tensor) -> Bool[Tensor, " source"]:
    """Return whether each source's output reaches any target, at any token."""
    is_gate_open = gates.reshape(graph.size(level), -1).any(dim=1)
    if level == "node":
        is_open = torch.ones(len(graph.sources), dtype=torch.bool)
        is_open[list(map(graph.sources.index, graph.heads))] = is_gate_open
        return is_open
    is_open = torch.zeros(len(graph.sources), dtype=torch.bool)
    for stage in graph.split_by_stage(is_gate_open):  # [target, upstream source]
        is_open[: stage.shape[1]] |= stage.any(dim=0)
    return is_open


def _project_open_heads(
    linear: nn.Linear, is_open: Bool[Tensor, " head"], d_head: int, inputs: Tensor
) -> Float[Tensor, "batch pos head*d_head"]:
    """Apply a query, key or value projection for the open heads, and return 0 for the others."""
    # With grouped-query attention, a key or a value is needed if any head of its group is open.
    is_needed = is_open.view(linear.out_features // d_head, -1).any(dim=1).repeat_interleave(d_head)
    bias = None if linear.bias is None else linear.bias[is_needed]
    outputs = inputs.new_zeros(*inputs.shape[:-1], linear.out_features)
    outputs[..., is_needed] = nn.functional.linear(inputs, linear.weight[is_needed], bias)
    return outputs
