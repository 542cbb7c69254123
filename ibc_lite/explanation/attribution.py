"""Measure what each head reads, what each component writes, and its importance at each position.

Every result is a mean over the analysis prompts, at the positions of the reference prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.circuit import Circuit
from ibc_lite.discovery.run import NEGLIGIBLE_KL
from ibc_lite.evaluation.evaluator import GateValues
from ibc_lite.evaluation.patching import build_fully_ablated_gates, build_token_gates
from ibc_lite.evaluation.reference_batch import ReferenceBatch
from ibc_lite.explanation.patch_runner import PatchRunner
from ibc_lite.graph import (
    EMBEDDING_HOOK,
    Activations,
    Graph,
    get_head_hook_name,
    get_mlp_hook_name,
    get_pattern_hook_name,
)
from ibc_lite.hooks import gated_logits
from ibc_lite.loss import compute_kl_per_prompt
from ibc_lite.model.compatibility import supports_level
from ibc_lite.model.forward import PADDING_TOKEN, cache_activations
from ibc_lite.tasks.metrics import build_top_1_masks, log_odds
from ibc_lite.tasks.task import Batch
from ibc_lite.utils.progress import ProgressGenerator

FINAL_RESIDUAL_HOOK = "ln_final.hook_in"
# The gate values at which gradients are taken. At 1 attention is saturated, and at 0 no signal
# reaches later components.
GRADIENT_GATE_VALUES = (0.4, 0.8)
# A head reads a position only if it has more than this fraction of the head's `value_delta_norm`.
MIN_READ_FRACTION = 0.25
# The order of the Gauss-Legendre rule that integrates the gradient of a direct effect.
QUADRATURE_POINT_COUNT = 5


@dataclass(frozen=True)
class DirectContributions:
    """What each source sends directly to the logits, at the last position of each prompt."""

    model: TransformerBridge
    rows: list[int]
    ablated_residual: Float[Tensor, "prompt d_model"]  # Final, in the fully ablated run.
    deltas: Float[Tensor, "source prompt d_model"]  # h − ε, or 0 without an edge to the logits.
    answer_mask: Bool[Tensor, "prompt vocab"]  # Without answers, the model's top-1 prediction.
    wrong_answer_mask: Bool[Tensor, "prompt vocab"]

    def _sum_deltas(self, components: Sequence[str]) -> Float[Tensor, "prompt d_model"]:
        sources = Graph.get_cached(self.model).sources
        return self.deltas[[sources.index(component) for component in components]].sum(dim=0)

    def unembed(self, residual: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Apply the model's final norm and unembedding to a residual stream."""
        logits = self.model.unembed(self.model.ln_final(residual))
        return self.model.adapter.apply_output_logits_transform(logits)

    def compute_logit_lens(self, components: Sequence[str]) -> Float[Tensor, "prompt vocab"]:
        """Return the logit lens of the components' summed deltas, without its bias terms."""
        # A row of zeros gives the bias terms in the same product, which reads the matrix once.
        logits = self.unembed(pad(self._sum_deltas(components), (0, 0, 0, 1)))
        return logits[:-1] - logits[-1]

    def compute_answer_effects(self, component: str) -> list[float]:
        """Return the direct effects on the centred logits of the correct and the wrong answers."""
        residual = self.ablated_residual + self.deltas.sum(dim=0)
        increase = self.unembed(residual) - self.unembed(residual - self._sum_deltas([component]))
        increase -= increase.mean(dim=-1, keepdim=True)
        return [
            ((increase * mask).sum(-1) / mask.sum(-1)).mean().item()
            for mask in (self.answer_mask, self.wrong_answer_mask)
        ]


@dataclass(frozen=True)
class ComponentStatistics:
    """The measurements from which groups are formed."""

    importance: Float[Tensor, "source pos"]  # The absolute gradient at each token gate.
    edge_importance: Float[Tensor, "edge pos"] | None  # None if the edges cannot be gated.
    attention: Float[Tensor, "head query key"]
    ablated_attention: Float[Tensor, "head query key"]  # In the fully ablated run.
    value_delta_norm: Float[Tensor, "head query key"]  # See `_compute_attention_statistics`.
    contributions: DirectContributions | None  # None if the edges cannot be gated.
    direct_effects: "pd.Series[float]"  # By source.
    logits: dict[str, Float[Tensor, " vocab"]]  # Of "model" and "circuit", on the reference prompt.

    def find_read_position(self, head_index: int, query: int) -> int | None:
        """Return the position that a head reads from `query`, or None if no position dominates."""
        norms = self.value_delta_norm[head_index, query, : query + 1]
        if norms.max() > MIN_READ_FRACTION * norms.sum():
            return int(norms.argmax())
        return None


def iter_component_statistics(runner: PatchRunner) -> ProgressGenerator[ComponentStatistics]:
    """Measure the runner's circuit. Call inside `frozen`, after `runner.iter_unpatched_run`."""
    model = runner.model
    graph = runner.graph
    circuit = runner.circuit
    length = runner.prompts.reference_length
    # Edges and direct effects both require that the sources sum to the residual stream.
    supports_edges = supports_level(model, "edge")

    importance = torch.zeros(len(graph.sources), length)
    edge_importance = torch.zeros(graph.size("edge"), length) if supports_edges else None
    attention_statistics = torch.zeros(3, len(graph.heads), length, length)
    logits = {}
    rows = []
    batch_outputs = []
    for reference in runner.select_analysis_batches():
        batch, ablation_values, model_logits = reference
        prompts = runner.prompts.pad_to(batch.tokens.shape[1])
        yield len(batch.rows) / len(prompts.analysis_rows)
        circuit_gates = GateValues(circuit.level, circuit.gates())
        circuit_cache, circuit_logits = _run_with_cache(model, reference, circuit_gates)
        ablated_gates = build_fully_ablated_gates(graph, batch.tokens.shape)
        ablated_cache, _ = _run_with_cache(model, reference, ablated_gates)

        batch_statistics = _compute_attention_statistics(graph, batch, circuit_cache, ablated_cache)
        for index, row in enumerate(batch.rows):
            # Align the key axis first, and then the query axis.
            key_aligned = prompts.align_to_reference(row, batch_statistics[:, index])
            attention_statistics += prompts.compute_mean_term(row, key_aligned.mT).mT
            if row == prompts.reference_row:
                logits = {"model": model_logits[index], "circuit": circuit_logits[index]}

        if supports_edges:
            deltas = _compute_output_deltas(model, circuit, circuit_cache, ablation_values)
            batch_outputs.append((ablated_cache[FINAL_RESIDUAL_HOOK][:, -1], deltas, model_logits))
            rows += batch.rows

        for gate_value in GRADIENT_GATE_VALUES:
            yield 0
            source_gradients, edge_gradients = _compute_gate_gradients(
                runner, reference, gate_value, per_edge=supports_edges
            )
            for index, row in enumerate(batch.rows):
                importance += prompts.compute_mean_term(row, source_gradients[:, index])
                if edge_importance is not None:
                    edge_importance += prompts.compute_mean_term(row, edge_gradients[:, index])

    contributions = None
    direct_effects = torch.full((len(graph.sources),), torch.nan)
    if supports_edges:
        contributions = _combine_contributions(runner, rows, batch_outputs)
        direct_effects = _compute_direct_effects(runner, contributions)
    # If two prompts have their labels in different orders, alignment can put a key after its query.
    attention, ablated_attention, value_delta_norm = attention_statistics.tril()
    return ComponentStatistics(
        importance,
        edge_importance,
        attention,
        ablated_attention,
        value_delta_norm,
        contributions,
        pd.Series(direct_effects.tolist(), graph.sources, name="direct_effect"),
        logits,
    )


@torch.no_grad()
def _run_with_cache(
    model: TransformerBridge, reference: ReferenceBatch, gates: GateValues
) -> tuple[Activations, Tensor]:
    """Run a gated pass. Return its sources, attention patterns and values, and its logits."""
    graph = Graph.get_cached(model)
    hook_names = graph.get_source_hook_names("edge")
    if FINAL_RESIDUAL_HOOK in model.hook_dict:  # A post-norm model has no final norm.
        hook_names.append(FINAL_RESIDUAL_HOOK)
    for layer in range(graph.n_layers):
        hook_names += [get_pattern_hook_name(layer), _get_value_hook_name(layer)]
    batch, ablation_values, _ = reference
    with cache_activations(model, hook_names) as cache:
        # A plain dict carries no KV cache, so the pass computes every position.
        logits = gated_logits(model, batch.tokens, dict(ablation_values), *gates)
    return cache, logits


def _get_value_hook_name(layer: int) -> str:
    return f"blocks.{layer}.attn.hook_v"


def _compute_attention_statistics(
    graph: Graph, batch: Batch, circuit_cache: Activations, ablated_cache: Activations
) -> Float[Tensor, "3 batch head query key"]:
    """Return the circuit's attention, the ablated attention and `value_delta_norm`, on axis 0.

    A key adds attention × value, a·v, to a head's output. With a′ and v′ from the fully ablated
    run, `value_delta_norm` is ‖a·v − min(a, a′)·v′‖. It is 0 for a key that adds the same in both
    runs, however much attention that key receives.
    """

    def stack_heads(cache: Activations) -> tuple[Tensor, Tensor]:
        layers = range(graph.n_layers)
        patterns = torch.cat([cache[get_pattern_hook_name(layer)] for layer in layers], dim=1)
        values = torch.cat([cache[_get_value_hook_name(layer)] for layer in layers], dim=2)
        # With grouped-query attention, several heads share each value.
        group_size = len(graph.heads) // values.shape[2]
        return patterns, values.transpose(1, 2).repeat_interleave(group_size, dim=1)

    def compute_dot_product(first: Tensor, second: Tensor) -> Float[Tensor, "batch head 1 key"]:
        return (first * second).sum(dim=-1).unsqueeze(2)

    attention, values = stack_heads(circuit_cache)
    ablated_attention, ablated_values = stack_heads(ablated_cache)
    shared_attention = attention.minimum(ablated_attention)
    # The first token is an attention sink, so additional attention to it does not count.
    for index, first_position in enumerate((batch.tokens == PADDING_TOKEN).sum(dim=1).tolist()):
        shared_attention[index, ..., first_position] = attention[index, ..., first_position]
    # Expanding the square avoids a tensor of shape [batch, head, query, key, d_head].
    squared_norm = (
        attention**2 * compute_dot_product(values, values)
        - 2 * attention * shared_attention * compute_dot_product(values, ablated_values)
        + shared_attention**2 * compute_dot_product(ablated_values, ablated_values)
    )
    return torch.stack([attention, ablated_attention, squared_norm.clamp(min=0).sqrt()])


@torch.enable_grad()
def _compute_gate_gradients(
    runner: PatchRunner, reference: ReferenceBatch, gate_value: float, *, per_edge: bool
) -> tuple[Float[Tensor, "source batch pos"], Float[Tensor, "edge batch pos"]]:
    """Return |∂ faithfulness / ∂ gate| with the circuit's components gated at `gate_value`.

    The gradients are scaled so that their sum over `GRADIENT_GATE_VALUES` is their mean.
    """
    (rows, tokens), ablation_values, model_logits = reference
    level, gates, token_gates = build_token_gates(runner.circuit, tokens.shape, per_edge=per_edge)
    assert token_gates is not None
    for component in runner.circuit.parts:
        if component != "m0":  # The first MLP counts as part of the embedding, and stays open.
            token_gates[runner.graph.sources.index(component)] = gate_value
    inputs = token_gates.requires_grad_(), gates.requires_grad_()
    logits = gated_logits(runner.model, tokens, ablation_values, level, gates, token_gates)

    score = runner.task.score(logits, rows)
    total_effect = runner.total_effect
    baselines = runner.task_evaluator.get_baselines()
    # Use the KL if there is no metric, the metric has no gradient, or faithfulness is undefined.
    if not score.requires_grad or baselines.invalid_reason:
        score = compute_kl_per_prompt(model_logits, logits)
        total_effect = max(baselines.empty.kl.mean().item(), NEGLIGIBLE_KL)
    objective = score.sum() / total_effect / len(GRADIENT_GATE_VALUES)
    source_gradients, edge_gradients = torch.autograd.grad(objective, inputs)
    # Closed gates are outside the circuit.
    return source_gradients.abs() * (token_gates > 0), edge_gradients.abs() * gates.detach()


def _compute_output_deltas(
    model: TransformerBridge, circuit: Circuit, cache: Activations, ablation_values: Activations
) -> Float[Tensor, "source batch d_model"]:
    """Return h − ε at the last position, as each source sends it to the logits."""

    def compute_delta(hook_name: str) -> Tensor:
        return cache[hook_name][:, -1] - ablation_values[hook_name][:, -1].to(cache[hook_name])

    deltas = [compute_delta(EMBEDDING_HOOK).unsqueeze(0)]
    for layer, block in enumerate(model.blocks):
        z = compute_delta(get_head_hook_name(layer))
        deltas.append(einsum(z, block.attn.W_O, "batch head z, head z d -> head batch d"))
        deltas.append(compute_delta(get_mlp_hook_name(layer)).unsqueeze(0))
    _, edge_gates, source_gates = build_token_gates(circuit, (1, 1), per_edge=True)
    assert source_gates is not None
    logit_gates = circuit.graph.split_by_stage(edge_gates)[-1][0]  # The last stage is the logits.
    return torch.cat(deltas) * (logit_gates * source_gates).to(deltas[0])


def _combine_contributions(
    runner: PatchRunner, rows: list[int], batch_outputs: list[tuple[Tensor, Tensor, Tensor]]
) -> DirectContributions:
    """Concatenate each batch's (ablated residual, deltas, model logits), and add answer masks."""
    residuals, deltas, logits = zip(*batch_outputs, strict=True)
    if runner.task.answer_tokens is None:
        masks = build_top_1_masks(torch.cat(logits))
    else:
        masks = runner.task.build_answer_masks(torch.cat(logits), rows)
    return DirectContributions(
        runner.model, rows, torch.cat(residuals), torch.cat(deltas, dim=1), *masks
    )


@torch.enable_grad()
def _compute_direct_effects(
    runner: PatchRunner, contributions: DirectContributions
) -> Float[Tensor, " source"]:
    """Attribute the circuit's metric, minus that of the fully ablated run, to the sources.

    This is direct logit attribution with integrated gradients, along the line from the ablated
    residual stream to the circuit's. The effects therefore sum to the difference for any metric.
    """
    # The rule is for the interval [−1, 1]. (1 + point) / 2 and weight / 2 map it to [0, 1].
    points, weights = np.polynomial.legendre.leggauss(QUADRATURE_POINT_COUNT)
    total_delta = contributions.deltas.sum(dim=0)
    path = torch.stack(
        [contributions.ablated_residual + (1 + point) / 2 * total_delta for point in points]
    )
    integral = torch.zeros((), device=path.device)
    for weight, logits in zip(weights, contributions.unembed(path.requires_grad_()), strict=True):
        if runner.task.has_metric:
            score = runner.task.score(logits, contributions.rows)
        else:
            score = log_odds(logits, contributions.answer_mask, contributions.wrong_answer_mask)
        integral = integral + weight / 2 * score.mean()
    if not integral.requires_grad:
        return torch.full((len(contributions.deltas),), torch.nan)
    (gradients,) = torch.autograd.grad(integral, path)
    return einsum(contributions.deltas, gradients, "source prompt d, point prompt d -> source")
