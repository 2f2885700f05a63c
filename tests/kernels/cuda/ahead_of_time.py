"""A CUDA back end whose launches compile for an H100 and run nothing, so that it needs no GPU.

It patches torch and Triton for good, so it belongs in a process of its own.
"""

import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from sparsekit.kernels.cuda.attention import self_test as trial
from sparsekit.kernels.cuda.backend import CudaBackend

launched = []
"""The arguments that reached the launcher, whose descriptors are what they were filled with."""


class Launcher:
    """Triton's own handling of descriptors, around a launch that only takes note."""

    def __init__(self, kernel):
        formats = getattr(kernel.metadata, "tensordesc_meta", None)
        self.launch = driver.wrap_handle_tensordesc(launched.append, kernel.src.signature, formats)

    def __call__(self, *arguments):
        self.launch(arguments[9:])


def compiling_backend():
    """The back end, and a list to which the first of each launch adds its compiled kernel."""
    warnings.simplefilter("error")  # The interpreter gives none of the compiler's.
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **named):
        compiled.append(found := run(kernel, *arguments, warmup=True, **named))
        handles = {"function": None, "packed_metadata": None, "metadata": found.metadata}
        return SimpleNamespace(run=Launcher(found), **handles)

    def fill(*layout):
        return layout

    triton.JITFunction.run, trial.IS_NEEDED = compile_only, False
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            utils=SimpleNamespace(fill_tma_descriptor=fill, fill_tma_descriptor_tiled=fill),
        )
    )
    torch.cuda.current_device = lambda: None
    torch.cuda.device = nullcontext
    torch.cuda.current_stream = lambda device: SimpleNamespace(synchronize=lambda: None)
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(
        multi_processor_count=132, uuid=""
    )
    return CudaBackend("cuda:0", torch.device("cpu")), compiled
