"""Padded batches give the results of running each prompt length separately."""

from functools import partial

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ibc_lite as ibc
from ibc_lite.evaluation import Evaluator
from ibc_lite.model import padding
from tests.model.test_kv_cache import HEADS_ONLY_CONFIGS
from tests.model.test_sparse_edges import MODEL_BUILDERS as EDGE_MODEL_BUILDERS
from tests.support import tiny_models
from tests.support.explanations import build_full_circuit

LENGTHS = (9, 3, 7, 4, 8, 5, 6, 3, 9, 7)


def build_compatibility_mode_model():
    """This mode masks attention with −inf, so a padding token's row of scores is all −inf."""
    model = tiny_models.build_gpt2()
    model.enable_compatibility_mode()
    return model


MODEL_BUILDERS = {
    **EDGE_MODEL_BUILDERS,
    **{
        config.model_type: partial(tiny_models.build_bridge, config, config.model_type)
        for config in HEADS_ONLY_CONFIGS
    },
    "compatibility mode": build_compatibility_mode_model,
}


def assert_padding_preserves(compute_results, monkeypatch):
    actual = compute_results()
    monkeypatch.setattr(padding, "supports_padding", lambda model: False)
    torch.testing.assert_close(actual, compute_results(), rtol=1e-3, atol=1e-4)


def count_batches(model, task):
    with ibc.frozen(model):
        return len(list(Evaluator(model, task, "node").iter_references()))


@pytest.mark.parametrize("family", MODEL_BUILDERS)
def test_padding_preserves_explanation_measurements(family, monkeypatch):
    model = MODEL_BUILDERS[family]()
    task = tiny_models.build_solved_task(model, LENGTHS)
    assert count_batches(model, task) == 1

    def compute_results():
        explanation = ibc.explain(model, task, build_full_circuit(model, "node"), row=2)
        statistics = explanation.statistics
        assert explanation.n_prompts == len(LENGTHS)
        return [
            statistics.importance,
            statistics.edge_importance,
            statistics.attention,
            statistics.value_delta_norm**2,  # The root amplifies rounding errors near 0.
            [group.effect for group in explanation.group_names],
            [link.effect for link in explanation.group_links],
            explanation.alone.kl,
        ]

    assert_padding_preserves(compute_results, monkeypatch)


@pytest.mark.parametrize("ablation", ["corrupted", "shuffled", "gaussian", "mean", "zero"])
def test_padding_preserves_evaluations_and_patches(tiny_model, ablation, monkeypatch):
    task = tiny_models.build_solved_task(tiny_model, LENGTHS)
    circuit = ibc.Circuit.from_components(tiny_model, ["input->a1.h0<v>", "a1.h0->logits"])
    patch = partial(ibc.patch, tiny_model, task, ablation=ablation)

    def compute_results():
        evaluations = [
            ibc.evaluate(tiny_model, task, circuit, ablation),
            patch("m0", at=1),
            patch("a0.h1", at="changed", into="a1.h0<k>"),
            patch("input", at=-2, direction="denoising"),
        ]
        return [(evaluation.kl, evaluation.metric) for evaluation in evaluations]

    assert_padding_preserves(compute_results, monkeypatch)


def test_padding_preserves_sweeps(tiny_model, monkeypatch):
    task = tiny_models.build_solved_task(tiny_model, LENGTHS)

    def compute_results():
        sweeps = [ibc.sweep_patches(tiny_model, task, site) for site in ("residual", "head")]
        return torch.tensor(pd.concat([sweep.table.stack() for sweep in sweeps]).tolist())

    assert_padding_preserves(compute_results, monkeypatch)


def test_probe_rejects_model_whose_positions_count_padding(tiny_model, task):
    def count_padding(module, arguments, keywords):
        return arguments, keywords | {"position_ids": None}

    tiny_model.original_model.register_forward_pre_hook(count_padding, with_kwargs=True)
    assert padding.supports_prefix_cache(tiny_model)
    assert count_batches(tiny_model, task) == len(set(task.lengths))


def test_probe_rejects_model_that_raises_on_padding(tiny_model, task):
    def require_no_padding(module, arguments, keywords):
        if not keywords["attention_mask"].all():
            raise NotImplementedError

    tiny_model.original_model.register_forward_pre_hook(require_no_padding, with_kwargs=True)
    assert padding.supports_prefix_cache(tiny_model)
    assert count_batches(tiny_model, task) == len(set(task.lengths))


def test_user_hook_disables_padding(tiny_model, task):
    tiny_model.add_hook("blocks.0.mlp.hook_out", lambda h, hook: h - h[:, :1])
    assert count_batches(tiny_model, task) == len(set(task.lengths))


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 20))), st.integers(1, 200))
def test_packing_keeps_order_and_token_limit(shared_tiny_model, shapes, max_tokens):
    packs = list(padding.iter_packed_indices(shared_tiny_model, shapes, max_tokens))
    assert [index for pack in packs for index in pack] == list(range(len(shapes)))
    for pack in packs:
        counts, lengths = zip(*(shapes[index] for index in pack), strict=True)
        assert len(pack) == 1 or sum(counts) * max(lengths) <= max_tokens
