"""Other people's benchmark tools, unmodified, kept from the network and from the user's home."""

import functools
import json
import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PROGRAMS = Path(__file__).parents[2] / ".venv/clients/bin"


def run_client(name, *arguments, folder):
    assert (PROGRAMS / name).exists(), "`make .venv/.clients` installs it"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"HOME": str(folder), "HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}
    done = subprocess.run(
        [PROGRAMS / name, *map(str, arguments)],
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def shared(path):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=path.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{path.name}"
        server.shutdown()


def llama_benchy(url, model, tokenizer, book, *flags):
    """Its report, and what it printed."""
    result = book.with_name("benchy.json")
    with shared(book) as book_url:
        place = ["--base-url", url, "--model", model, "--tokenizer", tokenizer, "--book-url", book_url]
        output = ["--format", "json", "--save-result", result, "--skip-coherence", "--exit-on-first-fail"]
        printed = run_client("llama-benchy", *place, *output, *flags, folder=book.parent)
    return json.loads(result.read_text()), printed


def evalscope(url, model, prompts, folder, *flags):
    """Its summary, and its percentiles."""
    folder.mkdir()
    (lines := folder / "prompts.txt").write_text("\n".join(" ".join(each.split()) for each in prompts))
    place = ["--url", f"{url}/chat/completions", "--model", model, "--api", "openai"]
    load = ["--dataset", "line_by_line", "--dataset-path", lines, "--number", len(prompts), "--stream"]
    run_client("evalscope", "perf", *place, *load, *flags, folder=folder)
    return [
        json.loads(next(folder.rglob(f"benchmark_{name}.json")).read_text())
        for name in ("summary", "percentile")
    ]
