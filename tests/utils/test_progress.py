from functools import partial

import pytest
from transformers.utils import logging

from ibc_lite.evaluation import evaluator
from ibc_lite.utils import progress


@pytest.fixture
def outputs(monkeypatch):
    """Mock a notebook, and return the list of updates for each displayed output."""
    histories = []

    class MockDisplayHandle(list):
        def update(self, data, raw):
            self.append(data)

    def display(data, **_):
        histories.append(MockDisplayHandle([data]))
        return histories[-1]

    monkeypatch.setattr(progress, "_is_notebook", lambda: True)
    monkeypatch.setattr(progress, "display", display)
    return histories


def test_interrupted_progress_bar_clears_its_output(outputs):
    with pytest.raises(KeyboardInterrupt), progress.show_progress_bar("Scoring") as advance:
        advance(0.5)
        raise KeyboardInterrupt
    [history] = outputs
    assert history[0]["text/plain"].startswith("Scoring:   0%")
    assert history[-1] == {}


@pytest.mark.parametrize("options", [{"show": False}, {"delay": 3600}])
def test_disabled_or_delayed_progress_bar_displays_nothing(outputs, options):
    with progress.show_progress_bar("Scoring", **options) as advance:
        advance(1)
    assert outputs == []


def test_loading_message_temporarily_disables_hugging_face_progress_bars(outputs):
    with progress.show_loading_message("gpt2"):
        assert not logging.is_progress_bar_enabled()
    assert logging.is_progress_bar_enabled()
    assert outputs[0][-1] == {}


@pytest.mark.parametrize("show", [True, False])
def test_baselines_advance_their_progress_bar(outputs, tiny_model, task, monkeypatch, show):
    """A delayed bar appears only when it advances, and baselines have no circuit to count."""
    monkeypatch.setattr(evaluator, "PROGRESS_DELAY_SECONDS", 1e-9)
    monkeypatch.setattr(progress, "tqdm", partial(progress.tqdm, mininterval=0))
    evaluator.Evaluator(tiny_model, task, "node").get_baselines(progress=show)
    assert len(outputs) == show


def test_task_preview_shows_temporary_status(outputs, task):
    task._repr_html_()
    assert outputs == [[{"text/plain": "Running the model on a sample of the prompts."}, {}]]
