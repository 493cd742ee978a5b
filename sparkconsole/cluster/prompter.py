"""Questions that the cluster may have to ask. The commands ask on the terminal, the console in dialogs."""


class Prompter:
    """With nobody to ask, every answer is no."""

    async def confirm(self, question: str) -> bool:
        return False

    async def trust(self, question: str) -> bool:
        """About a host key. Unlike `confirm`, no flag may answer it."""
        return False

    async def dare(self, question: str) -> bool:
        """About a risk that a command takes only under its own flag."""
        return False

    def warn(self, text: str) -> None:
        """Needs no answer."""

    async def secret(self, question: str) -> str | None:
        return None
