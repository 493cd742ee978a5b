"""Tries a grammar in a process of its own: some schemas overflow the compiler's stack, or take minutes."""

import hashlib
import subprocess
import sys
from collections import deque
from pathlib import Path

from worker.engine.api.errors import RefusalError

PATIENCE_S = 10.0
_TRIAL = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
_harmless: deque[bytes] = deque(maxlen=1024)


def require_harmless(grammar: str) -> None:
    """Whether it is also right is for the real compilation to say."""
    if (digest := hashlib.sha256(text := grammar.encode()).digest()) in _harmless:
        return
    try:
        trial = subprocess.run(_TRIAL, input=text, capture_output=True, timeout=PATIENCE_S)
        fault = "is nested too deeply" if trial.returncode < 0 else None
    except subprocess.TimeoutExpired:
        fault = f"takes more than {PATIENCE_S:g} s to compile"
    if fault:
        raise RefusalError(f"the schema cannot be enforced: it {fault}", code="invalid_json_schema")
    _harmless.append(digest)
