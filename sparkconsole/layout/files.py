"""Text files as people really save them."""

import codecs
from pathlib import Path

from worker.errors import InputError

MAX_BYTES = 2**20


def user_path(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        user = Path(path).parts[0][1:]
        raise InputError(f"{path}: there is no user {user}; your own home is ~/") from None


def read_text(path: Path, most_bytes: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(data) > most_bytes:
        raise InputError(f"{path}: larger than {most_bytes // 2**20} MiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from error
    # Text that is copied from a web page brings no-break spaces along.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
