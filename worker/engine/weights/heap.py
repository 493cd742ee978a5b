"""Loading frees most of what it allocates, in pieces that glibc would keep for later."""

import ctypes


def return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
