"""Map the token positions of a reference prompt to those of other prompts."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import eq

import torch
from jaxtyping import Float
from torch import Tensor

from ibc_lite.tasks.labels import CHANGED_LABEL, resolve_positions
from ibc_lite.tasks.task import Task
from ibc_lite.tasks.tokenization import shuffle_rows_by_content

# A group's effect takes one forward pass for each prompt, so it can use many short prompts.
MAX_ALIGNED_PROMPTS = 32
MAX_ALIGNED_TOKENS = 640
# Gradients, attention and links cost more, and use only the first prompts: the analysis prompts.
# Their token budget is larger, so that only very long prompts reduce their count.
MAX_ANALYSIS_PROMPTS = 12
MAX_ANALYSIS_TOKENS = 4096
# Two prompts of equal length probably fill one template if this fraction of their tokens is equal.
MIN_SHARED_FRACTION = 0.5

# From a position in the reference prompt to the matching position in another prompt.
# A position with no match is absent.
type PositionMap = dict[int, int]
type NamedSpans = dict[Hashable, Sequence[int]]  # Spans with equal names match each other.


@dataclass(frozen=True)
class AlignedPrompts:
    """Rows of a task, each with its position map. Iteration yields the rows."""

    position_maps: dict[int, PositionMap]  # By row, with the reference row first.
    reference_length: int

    def __iter__(self) -> Iterator[int]:
        return iter(self.position_maps)

    @property
    def rows(self) -> list[int]:
        """All aligned rows."""
        return list(self)

    @property
    def reference_row(self) -> int:
        """The row whose positions all results refer to."""
        return self.rows[0]

    @property
    def analysis_rows(self) -> list[int]:
        """The rows on which gradients, attention and links are measured."""
        return self.rows[:MAX_ANALYSIS_PROMPTS]

    def pad_to(self, length: int) -> "AlignedPrompts":
        """Return the alignment for a batch whose prompts are padded on the left to `length`."""
        position_maps = {}
        for row, position_map in self.position_maps.items():
            offset = length - 1 - position_map[self.reference_length - 1]
            position_maps[row] = {key: value + offset for key, value in position_map.items()}
        return AlignedPrompts(position_maps, self.reference_length)

    def align_to_reference(
        self, row: int, values: Float[Tensor, "... pos"]
    ) -> Float[Tensor, "... reference_pos"]:
        """Return the `values` of `row` at the reference prompt's positions, and 0 if unmatched."""
        position_map = self.position_maps[row]
        aligned = torch.zeros(*values.shape[:-1], self.reference_length)
        aligned[..., list(position_map)] = values[..., list(position_map.values())].cpu()
        return aligned

    def compute_mean_term(
        self, row: int, values: Float[Tensor, "... pos"]
    ) -> Float[Tensor, "... reference_pos"]:
        """Return the term that the `values` of `row` add to a mean over the analysis rows.

        At each position, the mean is over the prompts that have a match for that position.
        """
        positions = [
            position for other in self.analysis_rows for position in self.position_maps[other]
        ]
        return self.align_to_reference(row, values) / torch.bincount(torch.tensor(positions))


def align_positions(task: Task, reference_row: int, other_row: int) -> PositionMap | None:
    """Return the position map between two prompts, or None if they cannot be aligned.

    Prompts are aligned at their labels, and where they differ from their corrupted prompts.

    Args:
        task: The prompts, and their labels if any.
        reference_row: The prompt whose positions are the map's keys.
        other_row: The prompt whose positions are the map's values.
    """
    length = len(task.tokens[reference_row])
    has_labels = task.labels and task.labels[reference_row]
    if not has_labels and _is_aligned_by_index(task, reference_row, other_row):
        return {position: position for position in range(length)}
    anchors = _find_anchors(task, reference_row)
    other_anchors = _find_anchors(task, other_row)
    names = [name for name in anchors if name in other_anchors]
    if names == ["last", "first"]:
        return None

    positions = list(map(anchors.__getitem__, names))
    other_positions = list(map(other_anchors.__getitem__, names))
    position_map: PositionMap = {}
    for position, other_position in zip(positions, other_positions, strict=True):
        if other_position not in position_map.values():
            position_map.setdefault(position, other_position)

    # The tokens after an anchor match one to one, until either prompt reaches its next anchor.
    for start, other_start in zip(positions, other_positions, strict=True):
        stops = {*positions, *position_map}
        other_stops = {*other_positions, *position_map.values()}
        other_range = range(other_start + 1, len(task.tokens[other_row]))
        for position, other_position in zip(range(start + 1, length), other_range, strict=False):
            if position in stops or other_position in other_stops:
                break
            position_map[position] = other_position
    return position_map


def _is_aligned_by_index(task: Task, row: int, other_row: int) -> bool:
    """Return whether two unlabelled prompts have the same structure, position by position."""
    tokens = task.tokens[row]
    other_tokens = task.tokens[other_row]
    if list(map(tokens.index, tokens)) != list(map(other_tokens.index, other_tokens)):
        return False  # They differ in length, or repeat their tokens at different positions.
    if task.corrupted_tokens:
        # The sets need not be equal, because a span may share a token with its corrupted version.
        changed = _find_changed_positions(task, row)
        other_changed = _find_changed_positions(task, other_row)
        return changed <= other_changed or other_changed <= changed
    # In free text, lengths are equal by chance. Any of these three conditions rules that out.
    return (
        len(set(tokens)) < len(tokens)
        or sum(map(eq, tokens, other_tokens)) >= MIN_SHARED_FRACTION * len(tokens)
        or all(len(prompt) == len(tokens) for prompt in task.tokens)
    )


def _find_changed_positions(task: Task, row: int) -> set[int]:
    return set(resolve_positions(task, row, CHANGED_LABEL) if task.corrupted_tokens else ())


def _find_anchors(task: Task, row: int) -> dict[Hashable, int]:
    """Return the positions at which a prompt is aligned, by name and in order of precedence."""
    anchors: dict[Hashable, int] = {"last": len(task.tokens[row]) - 1, "first": 0}
    for name, span in _find_spans(task, row).items():
        # A span's last token takes precedence, since the model assembles the span's meaning there.
        anchors[name, "last"] = span[-1]
        anchors[name, "first"] = span[0]
    return anchors


def _find_spans(task: Task, row: int) -> NamedSpans:
    """Return a prompt's labels, followed by the spans that its corrupted prompt identifies."""
    labels = task.labels[row] if task.labels else {}
    spans: NamedSpans = {("label", name): span for name, span in labels.items()}
    changed = _find_changed_positions(task, row)
    if not changed:
        return spans

    # Heads read an occurrence of the answer, and an earlier occurrence of a changed token.
    tokens = task.tokens[row]
    last_changed = max(changed)
    answers = task.answer_tokens[row] if task.answer_tokens else ()
    if matches := [position for position, token in enumerate(tokens) if token in answers]:
        spans["answer"] = matches[:1]
    if tokens[last_changed] in tokens[:last_changed]:
        spans["earlier occurrence"] = [tokens.index(tokens[last_changed])]

    remaining = changed.difference(*spans.values()) | {last_changed}
    starts = sorted(position for position in remaining if position - 1 not in remaining)
    ends = sorted(position for position in remaining if position + 1 not in remaining)
    # Each name includes the span count, so spans match in order only if the counts are equal.
    for index, span in enumerate(zip(starts, ends, strict=True)):
        spans[f"changed span {index} of {len(starts)}"] = span
    spans["all changed spans"] = (starts[0], ends[-1])
    return spans


def select_aligned_prompts(
    task: Task,
    reference_row: int,
    candidate_rows: Collection[int] | None = None,
    preferred_rows: Collection[int] = (),
) -> AlignedPrompts:
    """Select distinct prompts that align with the reference prompt, within the token budgets.

    Args:
        task: The prompts.
        reference_row: The row of the reference prompt, which is always selected.
        candidate_rows: The rows to select from. The default is all rows.
        preferred_rows: The rows to select first. The order is otherwise random.
    """
    token_pairs = list(zip(task.tokens, task.corrupted_tokens or task.tokens, strict=True))
    length = len(task.tokens[reference_row])
    position_maps = {reference_row: {position: position for position in range(length)}}
    seen_pairs = {token_pairs[reference_row]}
    token_count = length
    for row in sorted(
        shuffle_rows_by_content(token_pairs), key=lambda row: row not in preferred_rows
    ):
        is_analysis_row = len(position_maps) < MAX_ANALYSIS_PROMPTS
        token_budget = MAX_ANALYSIS_TOKENS if is_analysis_row else MAX_ALIGNED_TOKENS
        if len(position_maps) == MAX_ALIGNED_PROMPTS or token_count + length > token_budget:
            break
        if token_pairs[row] in seen_pairs or (
            candidate_rows is not None and row not in candidate_rows
        ):
            continue
        if position_map := align_positions(task, reference_row, row):
            position_maps[row] = position_map
            seen_pairs.add(token_pairs[row])
            token_count += len(task.tokens[row])
    return AlignedPrompts(position_maps, length)
