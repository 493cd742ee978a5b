"""Loading frees most of what it allocates, in pieces that glibc and torch would keep for later."""

import ctypes

import torch


def return_freed_memory() -> None:
    torch.cuda.empty_cache()  # Without a GPU in use, it does nothing.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
