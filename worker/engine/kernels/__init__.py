"""The operations that a step spends its time in: one interface, a plain implementation and a tuned one."""

import torch

from worker.engine import report
from worker.engine.kernels.cpu.build import BuildError, build_library
from worker.engine.kernels.cpu.native import NativeKernels
from worker.engine.kernels.reference import Kernels

__all__ = ["Kernels", "fastest_kernels"]


def fastest_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type != "cpu" or dtype != torch.bfloat16:
        return Kernels()
    try:
        kernels = NativeKernels(build_library())
    except BuildError as error:
        report.say(report.NOTICE, f"running on plain torch, which is slower: {error}")
        return Kernels()
    if not kernels.is_threaded:
        report.say(report.NOTICE, "the CPU kernels use one thread, because the C compiler lacks OpenMP")
    return kernels
