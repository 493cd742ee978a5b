"""Downloads from the Hugging Face hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import HfApi, RepoFile, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from worker.errors import InputError, SparkError
from worker.spec.checkpoint import (
    SMALL_FILES,
    Checkpoint,
    Gguf,
    Safetensors,
    gguf_models,
    is_whole,
    with_quant,
)
from worker.spec.gguf import Header, parse_header
from worker.store.cache import HubModel, explained, require_space
from worker.store.checksums import checksum_of, recorded_checksum
from worker.store.progress import Transfer
from worker.store.ranges import open_remote

# Subfolders hold pooling settings and chat encoders, which engines read, and data sets, which they do not.
LARGEST_NESTED_BYTES = 2**20
TIMEOUT_S = 30


def download(
    model: HubModel,
    check: Callable[[Checkpoint], None],
    check_gguf: Callable[[Iterator[Header]], None],
    room_bytes: dict[str, int],
) -> None:
    """Small files and headers come first, so that the checks can refuse the model before its weights do."""
    with _explained(model):
        tree = HfApi().list_repo_tree(model.repo, revision=model.revision, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        checkpoint = _choose_gguf(model, sizes) if model.quant else _fetch_small_files(model, sizes, check)
        snapshot, weights = checkpoint.folder, checkpoint.weights()
        if absent := [name for name in weights if name not in sizes]:
            raise InputError(f"{model.repo} has no {absent[0]}; only safetensors and GGUF can be fetched")
        if model.quant:
            check_gguf(_remote_header(model, name, sizes[name]) for name in weights)
        wanted = [name for name in weights if not is_whole(snapshot / name)]
        total, needed = (sum(sizes[name] for name in names) for names in (weights, wanted))
        require_space(needed)
        if full := [
            f"{node} has room for {room / 1e9:.2f} GB" for node, room in room_bytes.items() if room < total
        ]:
            raise SparkError(f"the model takes {total / 1e9:.2f} GB, but {', '.join(full)}")
        transfer = Transfer("downloading", total, total - needed)
        for name in wanted:
            _download_shard(model, snapshot, name, transfer)
        model.point_at(snapshot.name)


def _fetch_small_files(
    model: HubModel, sizes: dict[str, int], check: Callable[[Checkpoint], None]
) -> Checkpoint:
    if gguf_models(sizes) and not any(name.endswith(".safetensors") for name in sizes):
        raise InputError(
            f"{model.repo} holds GGUF files; write {model.repo}:QUANT, for the built-in engine or llama.cpp"
        )
    if "config.json" not in sizes:
        raise InputError(f"{model.repo} has no config.json, so it is not a model that this engine can load")
    snapshot = Path(hf_hub_download(model.repo, "config.json", revision=model.revision)).parent
    check(checkpoint := Safetensors(snapshot))
    for name, size in sizes.items():
        if name.endswith(SMALL_FILES) and ("/" not in name or size < LARGEST_NESTED_BYTES):
            hf_hub_download(model.repo, name, revision=snapshot.name)
    check(checkpoint)  # The tokenizer's settings and the quantisation's are here only now.
    return checkpoint


def _choose_gguf(model: HubModel, sizes: dict[str, int]) -> Checkpoint:
    if not (everything := gguf_models(sizes)):
        raise InputError(
            f"{model.repo} has no GGUF files; name a GGUF repository, as in org/name-GGUF:Q4_K_M"
        )
    if len(found := with_quant(sizes, str(model.quant))) != 1:
        names = ", ".join(Path(name).stem for name in found or everything)
        raise InputError(
            f"{model.repo}:{model.quant} must match one GGUF model; put one of these after the colon: {names}"
        )
    commit = get_hf_file_metadata(hf_hub_url(model.repo, found[0], revision=model.revision)).commit_hash
    return Gguf(model.folder / "snapshots" / str(commit), found[0])


def _remote_header(model: HubModel, name: str, size: int) -> Header:
    url = hf_hub_url(model.repo, name, revision=model.revision)
    with (
        httpx.Client(headers=build_hf_headers(), timeout=TIMEOUT_S) as http,
        open_remote(http, url, size) as file,
    ):
        try:
            return parse_header(file, size)
        except ValueError as error:
            raise InputError(f"{name} of {model.repo} is not a GGUF file") from error


def _download_shard(model: HubModel, snapshot: Path, name: str, transfer: Transfer) -> None:
    shard = snapshot / name
    _discard(shard)
    hf_hub_download(model.repo, name, revision=snapshot.name, tqdm_class=_bar_for(transfer))
    if (expected := recorded_checksum(shard)) and checksum_of(shard, like=expected) != expected:
        _discard(shard)
        raise SparkError(f"{name} arrived from the hub with the wrong checksum; start again to fetch it anew")


def _discard(shard: Path) -> None:
    shard.resolve().unlink(missing_ok=True)
    shard.unlink(missing_ok=True)


def _bar_for(transfer: Transfer) -> type[tqdm]:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(disable=True)
            transfer.advance(kwargs.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            transfer.advance(int(n or 0))

    return Bar


@contextmanager
def _explained(model: HubModel) -> Iterator[None]:
    try:
        yield
    except SparkError:
        raise
    except GatedRepoError as error:
        raise InputError(f"{model.repo} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except RevisionNotFoundError as error:
        raise InputError(f"{model.repo} has no revision {model.revision!r}") from error
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise InputError(
                f"the model {model.repo} was not found on the hub; "
                "check its name, or set HF_TOKEN if it is private"
            ) from error
        cause = (explained(error) if isinstance(error, OSError) else str(error)).partition("\n")[0] or type(
            error
        ).__name__
        raise SparkError(f"cannot download {model.repo}: {cause}") from error
