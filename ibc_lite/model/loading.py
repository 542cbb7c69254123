"""Load a model, and select a device and a precision that are numerically accurate for it."""

import shutil
import subprocess
import warnings
from functools import cache
from pathlib import Path
from weakref import WeakSet

import torch
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from jaxtyping import Int
from torch import Tensor
from torch.nn.functional import kl_div
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.graph import EMBEDDING_HOOK
from ibc_lite.model.forward import (
    get_device,
    get_lock,
    has_hooks,
    move_to_device,
    next_token_logits,
)
from ibc_lite.model.freezing import frozen
from ibc_lite.model.kernels import has_avx512
from ibc_lite.utils.progress import show_loading_message

SUPPORTED_DTYPES = [torch.float32, torch.bfloat16]
# In nats. bfloat16 changes GPT-2's prediction by a KL of about 0.001, and Pythia's by 0.15 or more.
MAX_ROUNDING_KL = 0.01
# Any other device type must reproduce the CPU's results within the relative tolerance below.
TRUSTED_DEVICES = ("cpu", "cuda")
DEVICE_TOLERANCE = 1e-3

_VERIFIED_MODELS: WeakSet[TransformerBridge] = WeakSet()


def load_model(
    name: str | Path = "gpt2",
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
) -> TransformerBridge:
    """Load a TransformerLens model, with unprocessed weights.

    Args:
        name: The model's name on Hugging Face, or a local directory.
        device: By default, CUDA if it is available, and otherwise the CPU. Apple's MPS has produced
            incorrect IOI results, so it is used only on request, and only if it matches the CPU.
        dtype: The precision of the weights.
        revision: A branch, tag or commit on Hugging Face, such as Pythia's checkpoint "step1000".
    """
    if device is None and not torch.cuda.is_available():
        _warn_if_gpu_is_unused()
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch finds no CUDA device. Omit device= to use the CPU.")
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"The directory {str(path)!r} has no revisions. Omit {revision=}.")
        name = path.resolve()  # The name must not depend on the working directory.
    elif path.anchor:
        raise FileNotFoundError(f"There is no directory {str(path)!r}. Check the model's path.")
    try:
        with show_loading_message(str(name)), torch.inference_mode(False):
            model = TransformerBridge.boot_transformers(
                str(name), device=device, dtype=dtype, revision=revision
            )
            # A fused attention matrix is split into strided views, which `frozen` would copy.
            for weight in model.parameters():
                weight.data = weight.data.contiguous()
    except OSError as error:
        raise OSError(f"Could not load the model {str(name)!r}. {_get_hint(error)}") from None
    require_trusted_device(model)
    return model


def _get_hint(error: OSError) -> str:
    """Return the hub's instructions, as for a gated model or a rate limit, or a general hint."""
    cause: BaseException | None = error
    while cause is not None:
        # GatedRepoError is a subclass of RepositoryNotFoundError.
        if isinstance(cause, HfHubHTTPError) and type(cause) is not RepositoryNotFoundError:
            return f"Hugging Face responded: {cause}"
        cause = cause.__cause__
    return (
        "Check the spelling ('gpt2', for example), and the network: the first use downloads it. "
        f"The cause: {str(error).partition('\n')[0]}"
    )


@cache  # One warning for each process.
def _warn_if_gpu_is_unused() -> None:
    """Warn if nvidia-smi lists a GPU. Call this only when torch has no CUDA device."""
    executable = shutil.which("nvidia-smi")
    if executable is None:
        return
    result = subprocess.run([executable, "--list-gpus"], capture_output=True)
    if result.returncode != 0 or not result.stdout.startswith(b"GPU"):
        return
    if torch.version.cuda is None:
        hint = "This is a CPU-only build: install a CUDA build of torch."
    else:
        hint = (
            f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}."
        )
    warnings.warn(
        f"nvidia-smi lists a GPU, but torch {torch.__version__} cannot use it, so the model runs "
        f"on the CPU. {hint} Pass device='cpu' to silence this warning.",
        stacklevel=3,
    )


def require_trusted_device(model: TransformerBridge) -> None:
    """Raise ValueError if results on the model's device, such as MPS, differ from the CPU's."""
    device = get_device(model)
    if device.type in TRUSTED_DEVICES or model in _VERIFIED_MODELS:
        return
    device_results = _compute_probe_results(model)
    with get_lock(model):
        try:
            model.to("cpu")
            cpu_results = _compute_probe_results(model)
        finally:
            model.to(device)
    for expected, actual in zip(cpu_results, device_results, strict=True):
        if not (actual - expected).norm() <= DEVICE_TOLERANCE * expected.norm():
            raise ValueError(
                f"On {device.type!r} this model's results differ from the CPU's, so its "
                "circuits would be incorrect. Load it with device='cpu'."
            )
    _VERIFIED_MODELS.add(model)


def _compute_probe_results(model: TransformerBridge) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and a gradient for fixed tokens, as CPU tensors."""
    with torch.enable_grad(), frozen(model):
        tokens = torch.arange(48).view(3, 16)[:, : model.cfg.n_ctx] % model.cfg.d_vocab
        scale = move_to_device(model, torch.ones(model.cfg.d_model)).requires_grad_()
        with model.hooks(fwd_hooks=[(EMBEDDING_HOOK, lambda h, hook: scale * h)]):
            log_probabilities = next_token_logits(model, tokens).log_softmax(-1)
        (gradient,) = torch.autograd.grad(log_probabilities[:, 0].sum(), scale)
    return log_probabilities.detach().cpu(), gradient.cpu()


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu" and has_avx512():
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return False


def get_fastest_dtype(model: TransformerBridge) -> torch.dtype:
    """Return bfloat16 if it is native and there are no user hooks, which may assume float32."""
    if has_bfloat16(get_device(model)) and not has_hooks(model):
        return torch.bfloat16
    return torch.float32


def select_safe_dtype(model: TransformerBridge, tokens: Int[Tensor, "batch pos"]) -> torch.dtype:
    """Return the fastest dtype that preserves the model's predictions for `tokens`."""
    if get_fastest_dtype(model) == torch.bfloat16 and is_accurate_in_bfloat16(model, tokens):
        return torch.bfloat16
    return torch.float32


@torch.no_grad()
def is_accurate_in_bfloat16(model: TransformerBridge, tokens: Int[Tensor, "batch pos"]) -> bool:
    """Return whether bfloat16 changes the predictions by a KL below `MAX_ROUNDING_KL`."""
    with frozen(model):
        expected = next_token_logits(model, tokens).log_softmax(-1)
    with frozen(model, torch.bfloat16):
        actual = next_token_logits(model, tokens).log_softmax(-1)
    return bool(kl_div(actual, expected, reduction="batchmean", log_target=True) < MAX_ROUNDING_KL)
