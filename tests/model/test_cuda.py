"""Tests that require a CUDA device."""

import warnings

import pytest
import torch

import ibc_lite as ibc
from ibc_lite.model.forward import get_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def gpu_model():
    return ibc.load_model("gpt2")


def test_load_model_defaults_to_cuda(gpu_model):
    assert get_device(gpu_model).type == "cuda"


@pytest.mark.parametrize("level", ["node", "edge"])
def test_gpu_results_match_cpu(gpt2, gpu_model, level):
    task = ibc.ioi(gpt2, n=16)
    # Gaussian noise is sampled on the device, so it is the only device-dependent ablation.
    options = {"steps": 5, "noise": "shuffled", "dtype": torch.float32}
    cpu_run = ibc.discover(gpt2, task, level, **options)
    gpu_run = ibc.discover(gpu_model, task, level, **options)
    assert gpu_run.history["kl"].tolist() == pytest.approx(cpu_run.history["kl"].tolist(), abs=1e-3)
    circuit = cpu_run.circuit(len(cpu_run.values) // 5)
    expected = ibc.evaluate(gpt2, task, circuit)
    actual = ibc.evaluate(gpu_model, task, circuit)
    assert (actual.kl, actual.metric) == pytest.approx((expected.kl, expected.metric), abs=1e-3)


@pytest.mark.parametrize("level", ["node", "edge"])
@pytest.mark.parametrize("noise", ["gaussian", "shuffled", "corrupted"])
def test_training_step_synchronizes_once(gpu_model, level, noise):
    task = ibc.ioi(gpu_model, n=16)
    sync_counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The model itself synchronizes in every pass, to copy a constant for its attention mask.
        warnings.filterwarnings("ignore", module="transformers.masking_utils")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            ibc.discover(
                gpu_model,
                task,
                level,
                steps=4,
                noise=noise,
                progress=lambda _: sync_counts.append(len(caught)),
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sync_counts[-1] - sync_counts[-2] == 1


@pytest.mark.parametrize("level", ["node", "edge"])
def test_model_can_change_device_after_task_creation(tiny_model, task, level, tmp_path):
    circuit = ibc.discover(tiny_model, task, level, steps=3).circuit(3)
    expected = ibc.evaluate(tiny_model, task, circuit, "mean").kl
    tiny_model.to("cuda")
    assert ibc.evaluate(tiny_model, task, circuit, "mean").kl == pytest.approx(expected, abs=1e-4)
    ibc.discover(tiny_model, task, level, steps=3).save(tmp_path / "run")
    assert ibc.load_run(tmp_path / "run").values.device.type == "cpu"
