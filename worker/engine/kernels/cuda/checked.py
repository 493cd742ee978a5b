"""Triton's kernels, each compared with the reference on the actual device before it is trusted."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from worker.engine import report
from worker.engine.kernels.cuda import trials
from worker.engine.kernels.cuda.gpu import Gpu
from worker.engine.kernels.cuda.kernels import TritonKernels
from worker.engine.kernels.cuda.samples import Samples
from worker.engine.kernels.cuda.trials import Trial
from worker.engine.kernels.operands import Packed
from worker.engine.kernels.reference import Kernels
from worker.engine.weights.matrix import Matrix

# By the method that they try, and after those of the methods that it calls.
TRIALS: dict[str, Sequence[Trial]] = {
    "activate": [trials.activate],
    "norm": [trials.norm],
    "add_norm": [trials.add_norm],
    "norm_heads": [trials.norm_heads],
    "doubly_stochastic": [trials.doubly_stochastic],
    "route": [trials.route],
    "gate": [trials.gate],
    "turn_pairs": [trials.turn_pairs],
    "write": [trials.write],
    "rotate_and_cache": [trials.rotate_and_cache],
    "attend": [trials.attend],
    "attend_partly": [
        partial(trials.attend_partly, window=40),
        partial(trials.attend_partly, shape=(1, 1, 16, 576), is_fp8=True),
    ],
    "choose": [trials.choose],
    "attend_chosen": [trials.attend_chosen],
    "merge": [trials.merge],
    "delta_steps": [trials.delta_steps],
}
# The reference's forms of these read spans or values on the host, or copy from it.
NEEDED_FOR_CAPTURE = {"linear", "experts", "attend", "attend_partly", "choose"}
TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-4}


class CheckedKernels(TritonKernels):
    """Products are tried when a format is first packed, so `is_capturable` is final only after loading."""

    def __init__(self, gpu: Gpu, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(gpu)
        self._candidate, self._samples = TritonKernels(gpu), partial(Samples, device, dtype)
        self._tolerance, self._tried = TOLERANCES[dtype], set[tuple[str, str]]()
        self.replaced: list[str] = []
        for method, own in TRIALS.items():
            self._check(method, own)

    def pack(self, parts: Sequence[Matrix]) -> Packed:
        for part in parts:
            method, trial = ("experts", trials.experts) if part.shape[2:] else ("linear", trials.linear)
            if (method, part.format) not in self._tried and method not in self.replaced:
                self._tried.add((method, part.format))
                self._check(method, [partial(trial, format=part.format)])
        return super().pack(parts)

    def _check(self, method: str, own: Sequence[Trial]) -> None:
        if not (fault := next(filter(None, map(self._fault, own)), None)):
            return
        for kernels in (self, self._candidate):
            setattr(kernels, method, partial(getattr(Kernels, method), kernels))
        self.replaced.append(method)
        self.is_capturable &= method not in NEEDED_FOR_CAPTURE
        loss = " and rules out CUDA graphs" * (method in NEEDED_FOR_CAPTURE)
        report.say(
            report.NOTICE, f"{method} runs on plain torch, which is slower{loss}: its GPU kernel {fault}"
        )

    def _fault(self, trial: Trial) -> str | None:
        expected = trial(Kernels(), self._samples())
        try:
            found = trial(self._candidate, self._samples())
            error = max(relative_error(*pair) for pair in zip(found, expected, strict=True))
        except Exception as failure:  # Triton, ptxas, the C compiler and the driver each raise their own.
            cause = str(failure).strip().rpartition("\n")[2]
            return f"failed with {type(failure).__name__}: {cause}"
        return f"differs from the reference by {error:.2%}" if error > self._tolerance else None


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Infinite unless indices, infinities and NaNs are the same."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return torch.inf
    if not expected.is_floating_point():
        return 0 if torch.equal(found, expected) else torch.inf
    found, expected = found.double(), expected.double()
    is_finite = found.isfinite() & expected.isfinite()
    if not torch.allclose(found[~is_finite], expected[~is_finite], equal_nan=True):
        return torch.inf
    return float((found - expected)[is_finite].norm() / expected[is_finite].norm().clamp(min=1e-30))
