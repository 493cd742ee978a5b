"""Everything that the console can do. The keys, footer, help and palette are all made from this table.

An action is the method `do_NAME` of its owner. It is offered in the views that it names, while the owner's
`can_NAME`, if there is one, says so.
"""

from dataclasses import dataclass

EVERYWHERE = ()
PLOTS = ("overview", "nodes")
BENCH = ("bench",)
CHATTING = ("chat",)  # also beside the overview, while its input has the focus
KEY_NAMES = {
    "question_mark": "?",
    "slash": "/",
    "escape": "esc",
    "left_square_bracket": "[",
    "right_square_bracket": "]",
    "left_curly_bracket": "{",
    "right_curly_bracket": "}",
    "plus": "+",
    "minus": "-",
    "equals_sign": "=",
    "left": "←",
    "right": "→",
    "up": "↑",
    "down": "↓",
}


@dataclass(frozen=True)
class Action:
    owner: str
    name: str
    keys: str
    title: str
    help: str
    views: tuple[str, ...] = EVERYWHERE
    hint: int = 0  # its place in the footer; 0 is none
    changes: bool = False  # removed by --read-only

    @property
    def id(self) -> str:
        return f"{self.owner}.{self.name}"

    def key_names(self, is_typing: bool = False) -> list[str]:
        keys = [key for key in self.keys.split() if not is_typing or works_while_typing(key)]
        return [KEY_NAMES.get(key, key.upper() if key[1:].isdecimal() else key) for key in keys]


def works_while_typing(key: str) -> bool:
    return key.startswith(("ctrl+", "page")) or key == "escape" or key[1:].isdecimal()


GROUPS = {
    "app": "Everywhere",
    "control": "The layout",
    "opener": "Layouts, hosts and recordings",
    "plots": "Plots",
    "nodes": "Nodes",
    "chat": "Chat",
    "bench": "Bench",
    "plan": "Plan",
    "doctor": "Doctor",
    "logs": "Logs",
    "models": "Models",
    "player": "Replay",
}

ACTIONS = (
    Action("app", "overview", "1", "Overview", "The plots and every node"),
    Action("app", "nodes", "2", "Nodes", "One node in depth"),
    Action("app", "chat_view", "3", "Chat view", "The chat, on the whole screen"),
    Action("app", "bench_view", "4", "Bench view", "Benchmarks, past and running"),
    Action("app", "plan", "5", "Plan", "What fits, how fast, and which split is best"),
    Action("app", "doctor", "6", "Doctor", "What is wrong, with the evidence and a fix"),
    Action("app", "logs", "7", "Logs", "The engine's and the agents' logs"),
    Action("app", "models", "8", "Models", "Models and images on the nodes"),
    Action("app", "chat", "c", "Chat", "Go to the chat's input", hint=12),
    Action("app", "bench", "b", "Bench", "Measure what is serving", hint=15, changes=True),
    Action("app", "copy_endpoint", "y", "Copy endpoint", "The URL and its key, as shell variables", hint=40),
    Action("app", "back", "escape", "Back", "Leave the input, the plot or the view", hint=2),
    Action("app", "details", "i", "Details", "The failure and every warning, in full", hint=14),
    Action("app", "theme", "t", "Theme", "Switch between dark and light"),
    Action("app", "palette", "ctrl+p", "Commands", "Search all of these", hint=50),
    Action("app", "help", "question_mark f1", "Help", "Every key", hint=98),
    Action("app", "quit", "q ctrl+q", "Quit", "Asks whether to leave the layout running", hint=99),
    Action(
        "control", "start", "s f5", "Start", "Start the layout, as its file now is", hint=10, changes=True
    ),
    Action("control", "stop", "s f5", "Stop", "Stop the layout, after asking", hint=10, changes=True),
    Action(
        "control",
        "last_good",
        "",
        "Start as last good",
        "With the image and commit that last served",
        changes=True,
    ),
    Action("control", "dry_run", "", "Dry run", "Show what each node would run"),
    Action("opener", "layouts", "l", "Layouts", "Pick another layout", hint=13),
    Action(
        "opener",
        "edit",
        "e",
        "Edit layout",
        "Change it, and save it as your own",
        (*PLOTS, "plan"),
        changes=True,
    ),
    Action("opener", "import_file", "", "Import", "A recipe, or a saved list of hosts", changes=True),
    Action("opener", "hosts", "", "Pick hosts", "Probe hosts, and save them as the cluster", changes=True),
    Action("opener", "watch", "", "Watch a server", "One that something else started"),
    Action("opener", "replay", "r", "Replay", "A recorded run, or a file", PLOTS),
    Action("opener", "demo", "", "Demo", "Kimi K3 on sixteen Sparks, simulated"),
    Action("opener", "export", "", "Export the run", "As CSV, or as a recording to send"),
    Action("plots", "window", "w", "Window", "A longer time, up to a day", PLOTS, hint=20),
    Action("plots", "shorter", "W", "Shorter window", "A shorter time, down to a minute", PLOTS),
    Action("plots", "pause", "p", "Pause", "Hold the plots, or go on", PLOTS, hint=23),
    Action("plots", "maximise", "m", "Maximise", "One plot after another; or click one", PLOTS, hint=22),
    Action("plots", "next_node", "n down", "Node", "The next node's plots, or the total", PLOTS, hint=21),
    Action("plots", "previous_node", "N up", "Previous node", "The one before", PLOTS),
    Action("nodes", "shell", "o", "Shell", "Open a shell on this node", ("nodes",), hint=15, changes=True),
    Action("chat", "cut", "ctrl+t", "Stop answer", "Keep what has come so far", CHATTING, hint=3),
    Action("chat", "retry", "ctrl+r", "Retry", "Ask for the last answer again", CHATTING, hint=4),
    Action("chat", "edit", "ctrl+e", "Edit", "Take back the last question", CHATTING, hint=5),
    Action("chat", "copy", "ctrl+y", "Copy", "Copy the last answer", CHATTING, hint=6),
    Action("chat", "fold", "ctrl+g", "Reasoning", "Fold or unfold it; or click it", CHATTING, hint=31),
    Action("chat", "new", "ctrl+n", "New", "Start another conversation", CHATTING, hint=7),
    Action("chat", "open", "ctrl+o", "Open", "Reopen a saved conversation", CHATTING, hint=9),
    Action("chat", "settings", "ctrl+s", "Settings", "System prompt, sampling and tools", CHATTING, hint=8),
    Action("chat", "export", "", "Export the chat", "As Markdown or JSON", CHATTING),
    Action("chat", "page_up", "pageup", "Scroll up", "The conversation, by a page", CHATTING),
    Action("chat", "page_down", "pagedown", "Scroll down", "The conversation, by a page", CHATTING),
    Action("bench", "start", "b", "New", "Choose a suite, and measure", BENCH, hint=3, changes=True),
    Action("bench", "cut", "x", "Cut short", "Keep the cells that are finished", BENCH, hint=3, changes=True),
    Action("bench", "resume", "r", "Resume", "Measure what is left, or failed", BENCH, hint=4, changes=True),
    Action(
        "bench", "tune", "u", "Tune", "Try the best splits, and save the fastest", BENCH, hint=9, changes=True
    ),
    Action("bench", "next", "down", "Run", "An earlier one; or click it", BENCH, hint=16),
    Action("bench", "previous", "up", "Later run", "The one above", BENCH),
    Action("bench", "mark", "m", "Mark", "Compare it with the chosen run", BENCH, hint=6),
    Action("bench", "plots", "p", "Plots", "Or back to the tables", BENCH, hint=5),
    Action("bench", "copy", "k", "Copy", "As Markdown, for a forum", BENCH, hint=8),
    Action("bench", "export", "e", "Export", "As Markdown, JSON or CSV", BENCH, hint=17),
    Action("bench", "remove", "d", "Remove", "This run, after asking", BENCH, changes=True),
    Action("bench", "page_down", "pagedown", "More", "Scroll; or use the wheel", BENCH, hint=7),
    Action("bench", "page_up", "pageup", "Scroll back", "By half a screen", BENCH),
    Action(
        "plan",
        "apply",
        "enter a",
        "Apply",
        "Use this split for the next start",
        ("plan",),
        hint=3,
        changes=True,
    ),
    Action("plan", "next", "down", "Split", "Look at the next one; or click it", ("plan",), hint=4),
    Action("plan", "previous", "up", "Previous split", "The one before", ("plan",)),
    Action("plan", "depth", "d", "Depth", "More tokens in the context", ("plan",), hint=5),
    Action("plan", "streams", "u", "Users", "More streams at once", ("plan",), hint=6),
    Action("plan", "goal", "o", "Order", "By speed, context or throughput", ("plan",), hint=8),
    Action("plan", "what_if", "x", "What if", "Another context, format or hardware", ("plan",), hint=7),
    Action("plan", "notes", "n", "Notes", "All figures, warnings and assumptions", ("plan",), hint=9),
    Action("doctor", "check", "r", "Check again", "Run the quick checks", ("doctor",), hint=3, changes=True),
    Action(
        "doctor",
        "measure",
        "m",
        "Measure",
        "Links, memory, matrix speed, an all-reduce",
        ("doctor",),
        hint=4,
        changes=True,
    ),
    Action("doctor", "bundle", "x", "Export", "A report to share, without secrets", ("doctor",), hint=5),
    Action("doctor", "down", "down", "Scroll", "Down by a line; or use the wheel", ("doctor",), hint=6),
    Action("doctor", "up", "up", "Scroll back", "Up by a line", ("doctor",)),
    Action("logs", "search", "slash", "Search", "Find text", ("logs",), hint=3),
    Action("logs", "next_match", "n", "Next", "The next match", ("logs",), hint=4),
    Action("logs", "previous_match", "N", "Previous", "The match before", ("logs",)),
    Action("logs", "first_error", "e", "First error", "Jump to the earliest error", ("logs",), hint=5),
    Action("logs", "follow", "f end", "Follow", "Keep to the newest line, or not", ("logs",), hint=6),
    Action("logs", "next_node", "o", "One node", "Each node alone in turn, then all", ("logs",), hint=7),
    Action("logs", "up", "up", "Up", "By a line; or use the wheel", ("logs",)),
    Action("logs", "down", "down", "Down", "By a line", ("logs",)),
    Action("logs", "page_up", "pageup", "Page up", "By a screen", ("logs",)),
    Action("logs", "page_down", "pagedown", "Page down", "By a screen", ("logs",)),
    Action("logs", "top", "home", "Top", "The oldest line that is kept", ("logs",)),
    Action("models", "pull", "p", "Pull", "Bring a model to every node", ("models",), hint=3, changes=True),
    Action(
        "models", "remove", "d", "Remove", "From every node, after asking", ("models",), hint=4, changes=True
    ),
    Action("models", "reload", "r", "Reload", "Look again", ("models",), hint=5),
    Action("player", "toggle", "space", "Play/pause", "Play or pause", hint=8),
    Action("player", "back", "left_square_bracket", "-10 s", "Seek back", hint=8),
    Action("player", "forward", "right_square_bracket", "+10 s", "Seek on", hint=8),
    Action("player", "far_back", "left_curly_bracket", "-5 min", "Seek further back"),
    Action("player", "far_forward", "right_curly_bracket", "+5 min", "Seek further on"),
    Action("player", "start", "g", "Start of the run", "Seek to its first moment"),
    Action("player", "end", "G", "End", "Seek to its last moment", hint=8),
    Action("player", "faster", "plus equals_sign", "Faster", "Up to 300 times", hint=8),
    Action("player", "slower", "minus", "Slower", "Down to half"),
)
BY_ID = {action.id: action for action in ACTIONS}
