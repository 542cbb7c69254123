"""Progress reporting. It uses text, because a widget displays an error in a saved notebook."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from IPython import get_ipython
from IPython.display import DisplayHandle, display
from tqdm import tqdm
from transformers.utils import logging

BAR_FORMAT = "{l_bar}{bar:30}| {elapsed}<{remaining}"
PROGRESS_DELAY_SECONDS = 1

# A computation that yields after each forward pass, with the fraction of its current stage that the
# pass completed. Between passes, the caller can update a progress bar or handle widget events.
type ProgressGenerator[Result] = Generator[float, None, Result]


@contextmanager
def show_progress_bar(
    name: str, show: bool = True, delay: float = 0
) -> Iterator[Callable[[float], object]]:
    """Display a progress bar, and yield a function that advances it by a fraction of the total.

    Args:
        name: The bar's label.
        show: Whether to display the bar.
        delay: The number of seconds before the bar appears.
    """
    with tqdm(
        desc=name,
        total=1,
        file=_NotebookStatusLine() if _is_notebook() else None,
        bar_format=BAR_FORMAT,
        leave=False,
        delay=delay,
        disable=not show,
    ) as bar:
        yield lambda fraction: bar.update(min(fraction, 1 - bar.n))


def run_to_completion[Result](
    generator: ProgressGenerator[Result], name: str, show: bool = True, stage_count: int = 1
) -> Result:
    """Exhaust a progress generator, and return its result.

    Args:
        generator: The computation to run.
        name: The label of the progress bar, which appears after `PROGRESS_DELAY_SECONDS`.
        show: Whether to display the bar.
        stage_count: The number of stages. The fractions that each stage yields sum to 1.
    """
    with show_progress_bar(name, show, delay=PROGRESS_DELAY_SECONDS) as advance:
        while True:
            try:
                advance(next(generator) / stage_count)
            except StopIteration as stop:
                result: Result = stop.value
                return result


@contextmanager
def show_loading_message(model_name: str) -> Iterator[None]:
    """In a notebook, replace Hugging Face's progress widgets with a temporary status line."""
    if not (_is_notebook() and logging.is_progress_bar_enabled()):
        yield
        return
    message = f"Loading {model_name}. The first use downloads it, which can take minutes."
    logging.disable_progress_bar()
    try:
        with show_status(message):
            yield
    finally:
        logging.enable_progress_bar()


@contextmanager
def show_status(text: str) -> Iterator[None]:
    """In a notebook, display `text` until the block exits."""
    status_line = _NotebookStatusLine()
    if _is_notebook():
        status_line.write(text)
    try:
        yield
    finally:
        status_line.write("")


def _is_notebook() -> bool:
    return hasattr(get_ipython(), "kernel")


class _NotebookStatusLine:
    """A file-like object that displays its most recent write as one line of cell output."""

    encoding = "utf-8"  # tqdm draws Unicode blocks only if the file's encoding supports them.

    def __init__(self) -> None:
        self._handle: DisplayHandle | None = None

    def write(self, text: str) -> None:
        mime_bundle = {"text/plain": text.strip()} if text.strip() else {}
        if self._handle is not None:
            self._handle.update(mime_bundle, raw=True)
        elif mime_bundle:
            self._handle = display(mime_bundle, raw=True, display_id=True)
