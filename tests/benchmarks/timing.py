"""Clocks, and the reference step in which times are comparable across machines."""

import resource
import time

import torch

import ibc_lite as ibc
from ibc_lite.model.forward import get_device


def get_synchronized_time():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(action, *arguments, **keywords):
    start = get_synchronized_time()
    result = action(*arguments, **keywords)
    return get_synchronized_time() - start, result


def get_peak_memory_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def time_reference_step(model, repeat_count=2):
    """Time an ordinary float32 TransformerLens forward and backward pass over 100 prompts."""

    def run_step():
        for batch in ibc.ioi(model, n=100).batches(25):
            model(batch.tokens.to(get_device(model)))[:, -1].logsumexp(-1).sum().backward()

    seconds = min(time_call(run_step)[0] for _ in range(repeat_count))
    model.zero_grad()
    return seconds
