"""`Task`: tokenized prompts, and optionally their answers and corrupted prompts."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.graph import Graph
from ibc_lite.model.forward import next_token_logits
from ibc_lite.model.freezing import frozen
from ibc_lite.model.memory import get_max_batch_tokens
from ibc_lite.tasks.counterfactuals import transpose_rows
from ibc_lite.tasks.errors import DROP_UNEQUAL_HINT, UNEQUAL_LENGTH_HINT, TaskError, raise_errors
from ibc_lite.tasks.fields import build_task_fields, require_known_options
from ibc_lite.tasks.io import saving
from ibc_lite.tasks.labels import find_label_positions
from ibc_lite.tasks.metrics import DISPLAY_NAMES, METRICS, Metric, logit_diff, prob_diff
from ibc_lite.tasks.templates import FilledRow, Slots, TextSpec, generate_rows
from ibc_lite.tasks.tokenization import (
    Labels,
    Tokens,
    compute_checksum,
    decode_tokens,
    format_tokens,
    shuffle_rows_by_content,
    strip_bos,
)
from ibc_lite.utils.progress import PROGRESS_DELAY_SECONDS, show_progress_bar, show_status
from ibc_lite.utils.validation import (
    require_choice,
    require_instance,
    require_integer,
    require_model,
    require_number,
    require_sequence,
)

Prompts = Iterable[str | Sequence[int]]
Answers = Iterable[str | int | Sequence[str] | Sequence[int]]

DEFAULT_PROMPT_COUNT = 128
# Without corrupted prompts, the ablations need two distinct prompts in each set. These are the
# numbers of distinct prompts from which a split in half, and the default split, provide that.
MIN_HALF_SPLIT_SIZE = 4
MIN_DEFAULT_SPLIT_SIZE = 8


class Batch(NamedTuple):
    """The row indices and tokens of some prompts. In a task's batches, all have one length."""

    rows: list[int]
    tokens: Int[Tensor, "batch pos"]


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """Tokenized prompts for one model, from `from_prompts`, `from_template` or `load_task`.

    Each list has one entry for each prompt. An index into these lists is called a row.
    """

    model: TransformerBridge
    prompts: list[str]
    tokens: list[Tokens]
    corrupted: list[str] | None = None
    corrupted_tokens: list[Tokens] | None = None
    answer_tokens: list[Tokens] | None = None
    wrong_tokens: list[Tokens] | None = None
    metric: Metric = logit_diff
    name: str | None = None  # Set by the built-in tasks, as the key of their published circuits.
    answers: list[list[str]] | None = None  # The scored tokens' text, with any leading space.
    wrong_answers: list[list[str]] | None = None
    long_answers: list[dict[int, str]] | None = None  # Maps a scored token to its whole answer.
    labels: list[Labels] | None = None  # The positions in `tokens` of each named span.
    # For each variable and row, a prompt of equal length in which only that variable differs.
    counterfactual_tokens: dict[str, list[Tokens | None]] = field(default_factory=dict)
    dropped_row_count: int = 0  # The rows that `unequal_twins="drop"` omitted.

    @classmethod
    def from_prompts(
        cls,
        model: TransformerBridge,
        prompts: Prompts,
        answers: Answers | None = None,
        wrong_answers: Answers | None = None,
        corrupted: Prompts | None = None,
        prepend_bos: bool | None = None,
        *,
        metric: str | Metric = "logit_diff",
        exact: bool | list[bool] = False,
        long_answers: str = "refuse",
        labels: Mapping[str, Sequence[str | int | Sequence[int] | None]] | None = None,
        counterfactuals: Mapping[str, Sequence[str | Sequence[int] | None]] | None = None,
        unequal_twins: str = "refuse",
    ) -> "Task":
        """Build a task from lists. Prompts alone are enough to discover a circuit.

        Args:
            model: The model whose tokenizer encodes the text.
            prompts: Strings that end just before the token to predict, or lists of token ids,
                from which padding is removed.
            answers: For each prompt, a one-token string, or a list if several are correct.
                If the prompts are token ids, the answers may be ids too.
            wrong_answers: In the same format. By default, every other token is wrong.
            corrupted: For each prompt, a corrupted prompt: it has the same token count, but lacks
                the information that determines the answer.
            prepend_bos: Whether to start with the BOS token. None uses the model's default.
            metric: "logit_diff", "prob_diff", "log_odds", or a function like those in
                `tasks.metrics`. Without wrong answers, "logit_diff" computes the log-odds.
            exact: Whether to use the answers verbatim, as one flag or as one for each prompt.
                Otherwise an answer such as 'Mary' gets a leading space where it needs one.
            long_answers: "refuse" raises for multi-token answers. "first" scores the first token
                that distinguishes the answers, and appends the preceding tokens to the prompt and
                the corrupted prompt.
            labels: For each label, one entry for each prompt: a substring that occurs once in it,
                indices into its tokens including any BOS, or None.
            counterfactuals: For each variable, one entry for each prompt: a prompt of equal token
                count in which only that variable differs, or None.
            unequal_twins: "refuse" raises if a corrupted prompt or a counterfactual has another
                token count than its prompt. "drop" omits that row, or that counterfactual.
        """
        fields = build_task_fields(
            model,
            prompts,
            answers,
            wrong_answers,
            corrupted,
            prepend_bos,
            metric,
            exact,
            long_answers,
            labels=labels,
            counterfactuals=counterfactuals,
            drop_invalid_counterfactuals=unequal_twins == "drop",
        )
        task = cls(**fields)
        task.require_changed_corrupted_prompts()
        return select_equal_length_rows(task, unequal_twins)

    @classmethod
    def from_template(
        cls,
        model: TransformerBridge,
        template: str | Sequence[str],
        slots: Slots,
        answer: TextSpec = None,
        wrong_answer: TextSpec = None,
        corrupt: TextSpec = None,
        n: int | None = None,
        seed: int = 0,
        *,
        wrong_answer_from_corrupted: bool = False,
        unequal_twins: str = "refuse",
        **options: Any,
    ) -> "Task":
        """Build a task by filling a template with slot values.

        Args:
            model: The model whose tokenizer encodes the text.
            template: A format string such as "The capital of {country} is", or a list of them.
            slots: The list of values for each name. Paired values share a slot, as in
                {("country", "capital"): [("France", "Paris"), ...]}. Two slots with the same
                list never take the same value in one prompt. A DataFrame is one slot, whose
                paired names are its columns.
            answer: A template such as "{capital}", a list of them if several are correct, or a
                function of the dictionary of slot values. A list of lists has one list for each
                template.
            wrong_answer: In the same format as `answer`.
            corrupt: The names of the slots to resample for the corrupted prompt, or the corrupted
                prompt's template, or a function that returns the corrupted prompt.
            n: The number of distinct prompts. By default 128, or all if there are fewer.
            seed: The seed for sampling templates and slot values.
            wrong_answer_from_corrupted: Whether the wrong answer is the corrupted prompt's answer.
            unequal_twins: Whether to "refuse" or "drop" the rows for which there is no corrupted
                prompt of equal token count.
            **options: `metric`, `prepend_bos`, `exact` and `long_answers`, as in `from_prompts`.
        """
        require_model(model)
        require_known_options(
            options,
            "answer=, wrong_answer=, corrupt=, n=, seed=, wrong_answer_from_corrupted=, "
            "unequal_twins=",
        )
        rows = generate_rows(
            model,
            template,
            slots,
            answer,
            wrong_answer,
            corrupt,
            DEFAULT_PROMPT_COUNT if n is None else n,
            seed,
            wrong_answer_from_corrupted=wrong_answer_from_corrupted,
        )
        if n is not None and len(rows) < n:
            cause = f"{n:,} prompts were requested, but there are only {len(rows):,} distinct ones."
            raise TaskError("n", cause, "Add slot values, or lower n.")
        return build_filled_task(model, rows, unequal_twins, **options)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the task to a file that `load_task` reads.

        Args:
            path: A .csv, .tsv, .json or .jsonl file or, for a task with only prompts, a .txt file.
            overwrite: Whether to replace an existing file that is not an unedited saved task.
        """
        saving.write(self, path, overwrite)

    def __len__(self) -> int:
        return len(self.prompts)

    def __repr__(self) -> str:
        return f"<Task {self.name or 'from prompts'}: {len(self)} prompts for {self.graph.model}>"

    def _repr_html_(self) -> str:
        from ibc_lite.views.task_preview import render_task

        with show_status("Running the model on a sample of the prompts."):
            return render_task(self)

    @property
    def graph(self) -> Graph:
        """The graph of the model that this task was tokenized for."""
        return Graph.get_cached(self.model)

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each prompt."""
        return [len(tokens) for tokens in self.tokens]

    @cached_property
    def counterfactuals(self) -> dict[str, list[str | None]]:
        """The text of `counterfactual_tokens`: for each variable, a prompt or None for each row."""
        return {
            variable: [
                decode_tokens(self.model, strip_bos(self.model, tokens)) if tokens else None
                for tokens in column
            ]
            for variable, column in self.counterfactual_tokens.items()
        }

    @property
    def has_metric(self) -> bool:
        """Whether the metric can be computed. Only the built-in metrics require answers."""
        return self.answer_tokens is not None or self.has_custom_metric

    @property
    def has_custom_metric(self) -> bool:
        """Whether the metric is a user-defined function."""
        return self.metric not in METRICS.values()

    @property
    def metric_name(self) -> str:
        """The metric's display name, which also says if only one token of an answer is scored."""
        name = getattr(self.metric, "__name__", "metric")
        if not self.has_custom_metric:
            name = DISPLAY_NAMES[name]
        return f"first-token {name}" if any(self.long_answers or []) else name

    @property
    def has_constant_answer(self) -> bool:
        """Whether the task has answers, and all prompts have the same correct answers."""
        return len({frozenset(tokens) for tokens in self.answer_tokens or []}) == 1

    @property
    def fingerprint(self) -> str:
        """A checksum of the tokens, which a run stores to identify its training task."""
        return compute_checksum(self._get_token_columns())

    def _get_token_columns(self) -> list[list[Tokens] | None]:
        return [self.tokens, self.corrupted_tokens, self.answer_tokens, self.wrong_tokens]

    def require_changed_corrupted_prompts(self) -> None:
        """Raise if any corrupted prompt equals its prompt, as in some previously saved tasks."""
        hint = (
            "Patching from an identical prompt changes nothing. Change the word that determines "
            "the answer, or remove the row."
        )
        errors = []
        for row, corrupted in enumerate(self.corrupted_tokens or []):
            if corrupted == self.tokens[row]:
                cause = f"the corrupted prompt equals the prompt {self.prompts[row]!r}."
                errors.append(TaskError("corrupted", cause, hint, row))
        raise_errors(errors)

    def take(self, rows: Iterable[int] | Iterable[bool] | slice) -> "Task":
        """Return a task with the prompts that `rows` selects: indices, a mask or a slice."""
        indices = _resolve_rows(rows, len(self))
        columns: dict[str, Any] = {
            name: [column[row] for row in indices]
            for name, column in vars(self).items()
            if isinstance(column, list)
        }
        columns["counterfactual_tokens"] = {
            variable: [column[row] for row in indices]
            for variable, column in self.counterfactual_tokens.items()
        }
        return replace(self, **columns, dropped_row_count=0)

    @torch.no_grad()
    def filter_correct(self) -> "Task":
        """Return a task with the prompts that the model gets right, as `is_right` defines it."""
        mask = torch.zeros(len(self), dtype=torch.bool)
        progress_bar = show_progress_bar("Filtering", delay=PROGRESS_DELAY_SECONDS)
        with frozen(self.model), progress_bar as advance:
            for rows, tokens in self.batches():
                mask[rows] = self.is_right(next_token_logits(self.model, tokens), rows).cpu()
                advance(len(rows) / len(self))
        if not mask.any():
            raise ValueError(
                f"The model gets none of the {len(self)} prompts right. Display the task, and "
                "compare its answers with the model's predictions."
            )
        return self.take(mask)

    def sample(self, max_prompts: int | None = None, max_tokens: int | None = None) -> "Task":
        """Return a deterministic random sample, which does not depend on the order of the rows.

        Args:
            max_prompts: The maximum number of prompts.
            max_tokens: The maximum total token count. The sample has at least one prompt.
        """
        contents = list(zip(*filter(None, self._get_token_columns()), strict=True))
        rows = shuffle_rows_by_content(contents)
        if max_prompts is not None:
            rows = rows[: require_integer("max_prompts", max_prompts, 1)]
        if max_tokens is not None:
            token_budget = require_integer("max_tokens", max_tokens, 1)
            cumulative_lengths = accumulate(len(self.tokens[row]) for row in rows)
            row_count = sum(length <= token_budget for length in cumulative_lengths)
            rows = rows[: max(1, row_count)]
        return self.take(rows)

    def split(self, test_share: float = 0.25, seed: int = 0) -> tuple["Task", "Task"]:
        """Split the task at random into (train, test). Duplicates of a prompt stay together.

        Args:
            test_share: The fraction of the distinct prompts to hold out.
            seed: The seed of the split, which gives the same result in every release.
        """
        if not 0 < require_number("test_share", test_share) < 1:
            raise ValueError(f"test_share must lie between 0 and 1, got {test_share!r}.")
        distinct_prompts = list(dict.fromkeys(self.tokens))
        distinct_count = len(distinct_prompts)
        if distinct_count < 2:
            raise ValueError("A task with one distinct prompt cannot be split. Add more prompts.")
        # Never change this sampling: a stored run would be tested on its training prompts.
        test_count = min(max(1, round(test_share * distinct_count)), distinct_count - 1)
        rng = random.Random(require_integer("seed", seed))
        held_out = set(rng.sample(distinct_prompts, test_count))
        train_rows = [row for row, tokens in enumerate(self.tokens) if tokens not in held_out]
        test_rows = [row for row, tokens in enumerate(self.tokens) if tokens in held_out]
        return self.take(train_rows), self.take(test_rows)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Yield each prompt once, in batches of at most `size` prompts of equal length."""
        for length, rows in self.group_rows_by_length().items():
            if size is None:
                batch_size = max(1, get_max_batch_tokens(self.model) // length)
            else:
                batch_size = require_integer("size", size, 1)
            for start in range(0, len(rows), batch_size):
                yield self._build_batch(rows[start : start + batch_size])

    def random_batches(self, size: int, seed: int = 0) -> Iterator[Batch]:
        """Yield batches of at most `size` prompts indefinitely, reshuffled in each epoch."""
        size = require_integer("size", size, 1)
        rng = random.Random(seed)
        while True:
            epoch = []
            for rows in self.group_rows_by_length().values():
                rng.shuffle(rows)
                batch_count = math.ceil(len(rows) / size)
                epoch += [rows[start::batch_count] for start in range(batch_count)]
            rng.shuffle(epoch)
            yield from map(self._build_batch, epoch)

    def group_rows_by_length(self) -> dict[int, list[int]]:
        """Return the row indices for each token count."""
        rows_by_length: dict[int, list[int]] = {}
        for row, tokens in enumerate(self.tokens):
            rows_by_length.setdefault(len(tokens), []).append(row)
        return rows_by_length

    def _build_batch(self, rows: list[int]) -> Batch:
        return Batch(rows, torch.tensor([self.tokens[row] for row in rows]))

    @torch.no_grad()
    def compute_clean_logits(
        self, model: TransformerBridge, rows: Iterable[int]
    ) -> dict[int, Tensor]:
        """Return the unablated model's next-token logits for each of `rows`."""
        rows = sorted(rows)
        logits: dict[int, Tensor] = {}
        if rows:
            for indices, tokens in self.take(rows).batches():
                batch_rows = [rows[index] for index in indices]
                logits.update(zip(batch_rows, next_token_logits(model, tokens), strict=True))
        return logits

    def build_answer_masks(
        self, logits: Float[Tensor, "batch vocab"], rows: Sequence[int]
    ) -> tuple[Bool[Tensor, "batch vocab"], Bool[Tensor, "batch vocab"]]:
        """Return the (correct, wrong) masks of `rows`, with the shape and device of `logits`."""
        masks = torch.zeros(2, *logits.shape, dtype=torch.bool)
        for mask, answers in zip(masks, (self.answer_tokens, self.wrong_tokens), strict=True):
            if answers:
                for index, row in enumerate(rows):
                    mask[index, list(answers[row])] = True
        # Both masks move to the GPU in one asynchronous copy.
        correct, wrong = masks.to(logits.device, non_blocking=logits.is_cuda)
        if not self.wrong_tokens:
            wrong = ~correct
        return correct, wrong

    def score(
        self, logits: Float[Tensor, "batch vocab"], rows: Sequence[int]
    ) -> Float[Tensor, " batch"]:
        """Return the metric for each of `rows`, or NaN if it needs answers that the task lacks."""
        if not self.has_metric:
            return logits.new_full((len(rows),), torch.nan)
        scores = self.metric(logits, *self.build_answer_masks(logits, rows))
        if not isinstance(scores, Tensor) or scores.shape != (len(rows),):
            raise ValueError(
                f"The metric {self.metric_name!r} must return a tensor with one number for each "
                "prompt. Do not average over the batch."
            )
        return scores

    def is_right(
        self, logits: Float[Tensor, "batch vocab"], rows: Sequence[int]
    ) -> Bool[Tensor, " batch"]:
        """Return, for each of `rows`, whether the correct answers outscore the wrong answers.

        Without wrong answers, return whether the top-1 prediction is correct.
        """
        if self.answer_tokens is None:
            raise ValueError("This task has no answers, so accuracy is undefined. Pass answers=.")
        correct, wrong = self.build_answer_masks(logits, rows)
        if self.wrong_tokens is None:
            return correct.gather(-1, logits.argmax(-1, keepdim=True))[:, 0]
        # A custom metric need not be positive where the model is correct.
        metric = prob_diff if self.has_custom_metric else self.metric
        return metric(logits, correct, wrong) > 0


def require_task(model: TransformerBridge, task: Task) -> None:
    """Raise unless `task` is a `Task` that was built for `model`."""
    require_instance("task", task, Task, "ibc.ioi(model) or Task.from_prompts(model, ...)")
    graph = Graph.of(model)
    if task.model is not model:
        Graph.of(task.model).require_match(graph, "task")


def require_row(task: Task, row: int) -> None:
    """Raise unless `row` is a valid index into `task`."""
    if require_integer("row", row) >= len(task):
        raise ValueError(f"row is {row}, but the task's rows go from 0 to {len(task) - 1}.")


def _resolve_rows(rows: Any, row_count: int) -> list[int]:
    """Convert the argument of `Task.take` to a non-empty list of indices."""
    if isinstance(rows, slice):
        rows = range(row_count)[rows]
    require_sequence("rows", rows)
    selection = np.array(rows.tolist() if isinstance(rows, Tensor) else list(rows))
    if selection.dtype == bool:
        require_sequence("the mask", selection, row_count)
        if isinstance(rows, pd.Series) and not rows.index.is_monotonic_increasing:
            raise ValueError(
                "The mask's index is not sorted, so its order is ambiguous. Pass mask.sort_index() "
                "to select by index, or mask.to_numpy() to select by position."
            )
        selection = np.flatnonzero(selection)
    if not selection.size:
        raise ValueError("rows is empty or all False, but a task needs at least one prompt.")
    if selection.ndim != 1 or selection.dtype.kind not in "iu":
        raise TypeError(f"rows must be integers, booleans or a slice, but has {selection[0]}.")
    return np.arange(row_count)[selection].tolist()


def select_equal_length_rows(task: Task, unequal_twins: str) -> Task:
    """Raise for, or "drop", the rows whose corrupted prompt has another token count."""
    require_choice("unequal_twins", unequal_twins, ("refuse", "drop"))
    corrupted_tokens = task.corrupted_tokens or task.tokens
    mask = [len(tokens) == len(task.tokens[row]) for row, tokens in enumerate(corrupted_tokens)]
    if unequal_twins == "drop" and any(mask):
        return replace(task.take(mask), dropped_row_count=mask.count(False))
    hint = DROP_UNEQUAL_HINT if any(mask) else UNEQUAL_LENGTH_HINT
    errors = []
    for row, is_equal in enumerate(mask):
        if not is_equal:
            cause = (
                f"the prompt is {format_tokens(task.model, task.tokens[row])}, but its "
                f"corrupted prompt is {format_tokens(task.model, corrupted_tokens[row])}."
            )
            errors.append(TaskError("corrupted", cause, hint, row))
    raise_errors(errors)
    return task


def build_filled_task(
    model: TransformerBridge, rows: list[FilledRow], unequal_twins: str = "refuse", **options: Any
) -> Task:
    """Build a task from filled templates, with their labels and counterfactuals.

    Args:
        model: The model whose tokenizer encodes the text.
        rows: The filled templates.
        unequal_twins, **options: See `Task.from_template`.
    """
    prompts, *optional_columns, spans, counterfactuals = zip(*rows, strict=True)
    answers, wrong_answers, corrupted = (
        None if all(cell is None for cell in column) else column for column in optional_columns
    )
    fields = build_task_fields(
        model,
        prompts,
        answers,
        wrong_answers,
        corrupted,
        counterfactuals=transpose_rows(counterfactuals),
        drop_invalid_counterfactuals=True,
        **options,
    )
    fields["labels"] = [
        find_label_positions(model, *row)
        for row in zip(prompts, fields["tokens"], spans, strict=True)
    ]
    fields["counterfactual_tokens"] = {
        name: column for name, column in fields["counterfactual_tokens"].items() if any(column)
    }
    task = Task(**fields)
    task.require_changed_corrupted_prompts()
    return select_equal_length_rows(task, unequal_twins)


def split_train_test(task: Task) -> tuple[Task, Task]:
    """Return the (train, test) split for code that discovers a circuit on the user's behalf.

    A small task is split in half. A task that is too small for that serves as both sets.
    """
    distinct_count = len(set(task.tokens))
    if distinct_count < (2 if task.corrupted_tokens else MIN_HALF_SPLIT_SIZE):
        return task, task
    if distinct_count < MIN_DEFAULT_SPLIT_SIZE:
        return task.split(test_share=0.5)
    return task.split()
