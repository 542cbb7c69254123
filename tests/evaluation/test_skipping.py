"""Skipping the closed heads and MLPs saves arithmetic, and leaves the logits unchanged."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ibc_lite as ibc
from ibc_lite.evaluation.skipping import skip_closed_components, supports_skipping
from ibc_lite.graph import Graph
from ibc_lite.hooks import gated_logits
from ibc_lite.model.forward import record
from tests.model.test_sparse_edges import CORRUPTED_PROMPTS, MODEL_BUILDERS, PROMPTS
from tests.support import tiny_models


@pytest.mark.parametrize("family", MODEL_BUILDERS)
@pytest.mark.parametrize(("level", "open_fraction"), [("node", 0.5), ("edge", 0.15)])
@torch.no_grad()
def test_skipping_preserves_logits(family, level, open_fraction):
    model = MODEL_BUILDERS[family]()
    graph = Graph.of(model)
    generator = torch.Generator().manual_seed(0)
    ablation_values = record(model, CORRUPTED_PROMPTS, "edge")
    assert supports_skipping(model)
    for _ in range(6):
        gates = (torch.rand(graph.size(level), generator=generator) < open_fraction).float()
        token_gates = torch.rand(len(graph.sources), *PROMPTS.shape, generator=generator).round()
        token_gates[torch.rand(len(graph.sources), generator=generator) < 0.2] = 0
        arguments = level, gates, token_gates
        expected = gated_logits(model, PROMPTS, ablation_values, *arguments)
        with skip_closed_components(model, *arguments):
            actual = gated_logits(model, PROMPTS, ablation_values, *arguments)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@torch.no_grad()
def test_closed_components_cost_no_matrix_products(tiny_model):
    def count_flops():
        with FlopCounterMode(display=False) as counter:
            tiny_model(PROMPTS)
        return counter.get_total_flops()

    graph = Graph.of(tiny_model)
    full_count = count_flops()
    with skip_closed_components(tiny_model, "edge", torch.zeros(graph.size("edge")), None):
        saved_count = full_count - count_flops()
    weight_count = graph.n_layers * (3 + 8) * graph.d_model**2  # Of q, k and v, and of the MLP.
    assert saved_count == 2 * PROMPTS.numel() * weight_count
    assert count_flops() == full_count


def test_probe_rejects_model_that_normalizes_across_heads():
    assert not supports_skipping(
        tiny_models.build_bridge(tiny_models.build_family_config("olmo2"), "olmo2")
    )


def test_user_hook_sees_closed_heads(tiny_model, task):
    queries = []
    tiny_model.add_hook("blocks.1.attn.hook_q", lambda q, hook: queries.append(q))
    ibc.evaluate(tiny_model, task, ibc.Circuit.from_components(tiny_model, ["a0.h0"]))
    assert queries
    assert all(query.any() for query in queries)
