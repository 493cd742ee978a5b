"""Tries a grammar in a process of its own: some schemas overflow the compiler's stack, or take minutes."""

import hashlib
import subprocess
import sys
from collections import deque

from worker.engine.api.errors import RefusalError

PATIENCE_S = 10.0
# On a smaller stack than the engine's, so that what passes here passes there with room to spare.
# Much is compiled only for the first mask. Bytes stand in for the model's tokens, which are slow to read.
_TRIAL = r"""
import re, sys, threading
from llguidance import LLMatcher, LLTokenizer
grammar = re.sub(r"<\[\d+\]>", "<[0]>", sys.stdin.buffer.read().decode())
threading.stack_size(2**21)
threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), grammar).compute_bitmask()).start()
"""
_harmless: deque[bytes] = deque(maxlen=1024)


def require_harmless(grammar: str) -> None:
    """Whether it is also right is for the real compilation to say."""
    if (digest := hashlib.sha256(text := grammar.encode()).digest()) in _harmless:
        return
    try:
        trial = subprocess.run(
            [sys.executable, "-c", _TRIAL], input=text, capture_output=True, timeout=PATIENCE_S
        )
        fault = "is nested too deeply" if trial.returncode < 0 else None
    except subprocess.TimeoutExpired:
        fault = f"takes more than {PATIENCE_S:g} s to compile"
    if fault:
        raise RefusalError(f"the schema cannot be enforced: it {fault}", code="invalid_json_schema")
    _harmless.append(digest)
