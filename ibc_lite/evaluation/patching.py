"""Activation patching and path patching: close selected gates at selected positions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.ablation.registry import AblationSpec
from ibc_lite.ablation.resampling import get_corrupted_tokens
from ibc_lite.circuit import Circuit
from ibc_lite.evaluation.evaluator import Evaluator, GateValues, SourcePrompts
from ibc_lite.evaluation.results import NO_TOTAL_EFFECT, Evaluation
from ibc_lite.graph import Graph, normalize_name, parse_component_name
from ibc_lite.tasks.counterfactuals import resolve_source
from ibc_lite.tasks.labels import PositionSpec, resolve_positions
from ibc_lite.tasks.task import Batch, Task, require_task
from ibc_lite.utils.validation import require_choice

type Source = str | Sequence[str | None] | None


def patch(
    model: TransformerBridge,
    task: Task,
    parts: str | Iterable[str],
    at: PositionSpec = None,
    into: str | Iterable[str] | None = None,
    ablation: AblationSpec = None,
    *,
    source: Source = None,
    direction: str = "noising",
) -> Evaluation:
    """Run the full model with some heads and MLPs patched, and compare it with the clean run.

    `effect` is the change in the metric. Faithfulness is on the task's scale for any `source`:
    1 for the clean run, and 0 for the run in which `ablation` replaces every component.

    Args:
        model: A TransformerLens model. It is not modified.
        task: The prompts.
        parts: The components to patch, such as "a9.h9", "9.9" or "m0". "input" is the embedding.
        at: The tokens to patch: a position (negative from the end), a label, one token of a label
            as in ("subject", -1), or "changed" for those that the corrupted prompt changes.
            None is all tokens.
        into: Targets such as "a9.h9<q>", "m10" or "logits". Only the direct paths from the
            components into these targets are then patched, which is path patching.
        ablation: The activations to patch in, as in `evaluate`.
        source: Patch from these prompts instead: the name of a variable in `task.counterfactuals`,
            or one prompt for each row. Rows whose prompt is None are skipped.
        direction: "noising" runs the clean prompts, and patches the source in. "denoising" runs
            the source, by default the corrupted prompts, and restores the clean activations.
    """
    require_task(model, task)
    graph = Graph.get_cached(model)
    sources = parse_sources(graph, parts)
    targets = None if into is None else _parse_targets(graph, sources, _list_names(into))
    source_prompts, rows = resolve_source_prompts(task, source, direction)
    positions = {row: resolve_positions(task, row, at) for row in rows}
    full_circuit = Circuit.from_components(model, graph.heads)

    def build_patch_gates(batch: Batch) -> GateValues:
        gates = build_token_gates(full_circuit, batch.tokens.shape, per_edge=targets is not None)
        for index, row in enumerate(batch.rows):
            # Positions from the end do not depend on the batch's padding.
            offsets = [position - len(task.tokens[row]) for position in positions[row]]
            close_gates(gates, graph, index, sources, offsets, targets)
        return gates

    evaluator = Evaluator(
        model,
        task,
        "edge" if targets else "node",
        ablation,
        rows=rows,
        use_token_gates=True,
        empty_gates=lambda batch: build_fully_ablated_gates(graph, batch.tokens.shape),
    )
    gate_functions = [build_patch_gates]
    if direction == "denoising":  # The unpatched run is then not one of the baselines.
        gate_functions.append(lambda batch: GateValues("node", full_circuit.gates()))
    result = evaluator.summarize(
        *evaluator.select_source(source_prompts).measure_gates(gate_functions)
    )
    return replace(
        result,
        source_name=source_prompts.name if source_prompts else result.ablation,
        direction=direction,
        # A patch has an effect even if the task has no total effect to divide it by.
        doubt=result.doubt.replace(NO_TOTAL_EFFECT, "The effect has no faithfulness scale"),
    )


def resolve_source_prompts(
    task: Task, source: Source, direction: str
) -> tuple[SourcePrompts | None, list[int]]:
    """Return the prompts that `source` and `direction` specify, and the rows of `task` with one.

    The prompts are None if the task's ablation is to be patched in.
    """
    require_choice("direction", direction, ["noising", "denoising"])
    is_denoising = direction == "denoising"
    rows = list(range(len(task)))
    if source is None:
        if not is_denoising:
            return None, rows
        if task.corrupted_tokens is None:
            raise ValueError(
                "direction='denoising' runs a source prompt, and this task has no corrupted "
                "prompts. Pass source=, or direction='noising'."
            )
        return SourcePrompts("corrupted", get_corrupted_tokens(task), is_denoising), rows
    tokens = resolve_source(task, source)
    name = f"“{source}” counterfactual" if isinstance(source, str) else "custom"
    return SourcePrompts(name, tokens, is_denoising), [row for row in rows if tokens[row]]


def parse_sources(graph: Graph, names: str | Iterable[str]) -> list[str]:
    """Validate one or more names of heads and MLPs, and return them in their canonical form."""
    return [parse_component_name(graph, name) for name in _list_names(names)]


def build_fully_ablated_gates(graph: Graph, shape: Sequence[int]) -> GateValues:
    """Return gates that ablate every source at every token of a [batch, pos] `shape`."""
    token_gates = torch.zeros(len(graph.sources), *shape)
    return GateValues("node", torch.ones(graph.size("node")), token_gates)


def build_token_gates(circuit: Circuit, shape: Sequence[int], per_edge: bool = False) -> GateValues:
    """Return the gates of `circuit`, with a gate for each source and token of a batch `shape`.

    With `per_edge`, each edge also has a gate at each token, as path patching requires.
    """
    graph = circuit.graph
    token_gates = torch.ones(len(graph.sources), *shape)
    if not per_edge:
        return GateValues(circuit.level, circuit.gates(), token_gates)
    if circuit.level == "edge":
        edge_gates = circuit.gates()
    else:  # In a circuit of heads every edge is open, and the other heads are closed as sources.
        edge_gates = torch.ones(graph.size("edge"))
        token_gates[[graph.sources.index(head) for head in circuit.complement().components]] = 0
    return GateValues("edge", edge_gates.view(-1, 1, 1).repeat(1, *shape), token_gates)


def close_gates(
    gates: GateValues,
    graph: Graph,
    batch_index: int,
    sources: Sequence[str],
    positions: Sequence[int],
    targets: Sequence[str] | None = None,
) -> None:
    """Patch one prompt of a batch, by setting gates to 0 in place.

    Args:
        gates: The result of `build_token_gates`.
        graph: The model's graph.
        batch_index: The prompt's index in the batch.
        sources: The components to patch.
        positions: The token positions to patch.
        targets: If given, only the edges from `sources` into these targets are closed.
    """
    assert gates.token_gates is not None
    if targets is None:
        values = gates.token_gates
        indices = [graph.sources.index(source) for source in sources]
    else:
        values = gates.gates
        indices = graph.find_edges(sources, targets)
    for position in positions:
        values[indices, batch_index, position] = 0


def _list_names(names: str | Iterable[str]) -> list[str]:
    if isinstance(names, Circuit):
        raise TypeError("Expected component names, got a Circuit. Pass circuit.components.")
    return [names] if isinstance(names, str) else list(names)


def _parse_targets(graph: Graph, sources: list[str], names: list[str]) -> list[str]:
    """Validate the names in `into`, and that at least one is downstream of `sources`."""
    targets = [normalize_name(name) for name in names]
    for target in targets:
        if target not in graph.targets:
            message = (
                f"{graph} has no target {target!r}. In into=, name a head's query, key or value, "
                "as in 'a1.h0<q>', an MLP, as in 'm1', or 'logits'."
            )
            if graph.group_size > 1:
                message += " A shared k or v input is named after its first head."
            raise ValueError(message)
    if not graph.find_edges(sources, targets):
        raise ValueError(
            f"No edge runs from {sources} into {targets}, so nothing would be patched. "
            "Choose targets in later layers than the patched components."
        )
    return targets
