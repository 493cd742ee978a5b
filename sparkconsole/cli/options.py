"""The arguments and options that several commands take."""

from typing import Annotated

import typer

LayoutName = Annotated[
    str | None,
    typer.Argument(
        metavar="[LAYOUT]", help="A path or a name. Left out: the one that is running, or was last."
    ),
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the layout.")
]
Hosts = Annotated[str | None, typer.Option(metavar="A,B", help="Use these hosts.")]
Reset = Annotated[bool, typer.Option("--reset", help="Drop the overrides that an earlier `up` remembered.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Answer confirmations with yes. Never trusts a host key.")
]
ApiKey = Annotated[
    str | None, typer.Option(envvar="SPARKCONSOLE_API_KEY", metavar="KEY", help="The server's key.")
]


def overrides_of(settings: list[str] | None, hosts: str | None, reset: bool = False) -> list[str] | None:
    """None stands for the remembered ones."""
    overrides = [*([f"cluster.hosts={hosts}"] if hosts is not None else []), *(settings or [])]
    return overrides if overrides or reset else None
