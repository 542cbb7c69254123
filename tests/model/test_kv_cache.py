import pytest
import torch
import transformers

from ibc_lite.graph import Graph
from ibc_lite.hooks import GATE_CONTEXTS, gated_logits
from ibc_lite.model.forward import record
from ibc_lite.model.freezing import frozen
from ibc_lite.model.kv_cache import (
    RecordedActivations,
    build_prefix_cache,
    record_with_kv_cache,
)
from ibc_lite.model.padding import stack_rows
from tests.support import tiny_models

MODEL_BUILDERS = {
    "gpt2": tiny_models.build_gpt2,
    "gpt_neox": tiny_models.build_parallel_model,
    "llama": tiny_models.build_grouped_query_model,
}
PROMPTS = torch.tensor([[1, 2, 3, 4, 5, 6], [3, 2, 1, 4, 5, 6]])
# The first row differs from its prompt at position 3, and the second at position 4.
CORRUPTED_PROMPTS = torch.tensor([[1, 2, 3, 9, 5, 6], [3, 2, 1, 4, 9, 6]])


def compute_logits_and_gradient(model, level, ablation_values):
    gates = torch.linspace(0, 1, Graph.of(model).size(level), requires_grad=True)
    logits = gated_logits(model, PROMPTS, ablation_values, level, gates)
    return logits, torch.autograd.grad(logits[:, 7].sum(), gates)[0]


@pytest.mark.parametrize("level", GATE_CONTEXTS)
@pytest.mark.parametrize("model_type", MODEL_BUILDERS)
def test_prefix_cache_preserves_logits_and_gradient(model_type, level):
    model = MODEL_BUILDERS[model_type]()
    with frozen(model):
        expected = compute_logits_and_gradient(
            model, level, record(model, CORRUPTED_PROMPTS, level)
        )
        recording = record_with_kv_cache(model, CORRUPTED_PROMPTS, level)
        assert build_prefix_cache(PROMPTS, recording).get_seq_length() == 3
        for _ in range(2):  # A pass must not modify the recorded keys and values.
            torch.testing.assert_close(
                compute_logits_and_gradient(model, level, recording), expected
            )


@pytest.mark.parametrize(("corrupted_tokens", "uncached_count"), [(PROMPTS, 1), (PROMPTS + 1, 6)])
def test_prefix_ends_at_first_difference_or_last_token(corrupted_tokens, uncached_count):
    cache = build_prefix_cache(
        PROMPTS, record_with_kv_cache(tiny_models.build_gpt2(), corrupted_tokens, "node")
    )
    assert 6 - cache.get_seq_length() == uncached_count


def test_user_hook_disables_prefix_cache():
    model = tiny_models.build_gpt2()
    model.add_hook("blocks.0.mlp.hook_out", lambda h, hook: h.flip(1))
    assert (
        build_prefix_cache(PROMPTS, record_with_kv_cache(model, CORRUPTED_PROMPTS, "node")) is None
    )


def test_stack_rows_preserves_keys_and_values():
    model = tiny_models.build_gpt2()
    reversed_batch = record_with_kv_cache(model, CORRUPTED_PROMPTS.flip(0), "edge")
    stacked = stack_rows([(reversed_batch, 1), (reversed_batch, 0)], length=6)
    expected = record_with_kv_cache(model, CORRUPTED_PROMPTS, "edge")
    torch.testing.assert_close([stacked, stacked.key_values], [expected, expected.key_values])


# These support only heads. The attention windows are longer than the probe's prompt.
HEADS_ONLY_CONFIGS = [
    tiny_models.build_family_config("gemma2", sliding_window=5),
    tiny_models.build_family_config("olmo2"),
    tiny_models.build_family_config("phi"),
    tiny_models.build_family_config("gptj", rotary_dim=4),
    tiny_models.build_family_config("bloom"),
    transformers.GPTNeoConfig(
        hidden_size=16,
        num_layers=2,
        num_heads=2,
        attention_types=[[["global", "local"], 1]],
        window_size=5,
        **tiny_models.TOKEN_CONFIG,
    ),
]


@pytest.mark.parametrize("config", HEADS_ONLY_CONFIGS, ids=lambda config: config.model_type)
def test_probed_prefix_cache_preserves_logits_and_gradient(config):
    model = tiny_models.build_bridge(config, config.model_type)
    with frozen(model):
        recording = record_with_kv_cache(model, CORRUPTED_PROMPTS, "node")
        assert build_prefix_cache(PROMPTS, recording).get_seq_length() == 3
        torch.testing.assert_close(
            compute_logits_and_gradient(model, "node", recording),
            compute_logits_and_gradient(model, "node", dict(recording)),
        )


def test_probe_rejects_cache_that_changes_positions(tiny_model):
    def restart_positions(module, inputs):
        return inputs[0] - inputs[0].min()

    tiny_model.pos_embed.original_component.register_forward_pre_hook(restart_positions)
    assert not isinstance(record_with_kv_cache(tiny_model, PROMPTS, "node"), RecordedActivations)
