"""Getting a model onto every node of a launch: from the hub at most once, then down a chain.

Each node of the chain passes bytes on as they arrive. So the source sends the model once, every link works at
the same time, and sixteen copies take little longer than one.
"""

from collections.abc import Awaitable, Callable

from worker.agent.failures import FailedError
from worker.protocol import Address, Failure, Launch, ModelJob, ModelOutcome
from worker.store.cache import is_path

# Gives nodes, by index, a job each, ends the jobs of the others, and waits for the outcomes.
Assign = Callable[[dict[int, ModelJob]], Awaitable[dict[int, ModelOutcome]]]


async def distribute(launch: Launch, assign: Assign) -> None:
    async def survey(model: str) -> dict[int, ModelOutcome]:
        return await assign(dict.fromkeys(range(len(launch.nodes)), ModelJob(kind="survey", model=model)))

    found = await survey(launch.layout.model)
    if is_path(launch.layout.model):
        _require_equal_sizes(launch, found)
        return
    pinned = next((outcome.pinned for outcome in found.values() if outcome.pinned), None)
    if not pinned and launch.relay:
        pinned = launch.relay.pinned
    elif not pinned:
        pinned = await _download(launch, found, assign)
        found = await survey(pinned)  # Nodes that share the downloader's cache now have it too.
    if lacking := [index for index, outcome in found.items() if outcome.pinned != pinned]:
        holders = [index for index in found if index not in lacking]
        await assign(_chain(launch, pinned, [*holders[:1], *lacking], found))


async def _download(launch: Launch, found: dict[int, ModelOutcome], assign: Assign) -> str:
    online = next((index for index, outcome in found.items() if outcome.reaches_hub), None)
    if online is None:
        message = f"no node has {launch.layout.model}, and none reaches the hub"
        raise FailedError(Failure(node=launch.nodes[0].name, message=message, needs_relay=True))
    room = {
        launch.nodes[index].name: each.room_bytes
        for index, each in found.items()
        if each.room_bytes is not None
    }
    outcomes = await assign({online: ModelJob(kind="download", model=launch.layout.model, room_bytes=room)})
    return str(outcomes[online].pinned)


def _chain(
    launch: Launch, pinned: str, order: list[int], found: dict[int, ModelOutcome]
) -> dict[int, ModelJob]:
    upstream, upstream_name = None, "the console"
    if launch.relay and not found[order[0]].folder:
        upstream = Address(host="127.0.0.1", port=launch.relay.port)
    jobs = {}
    for index, following in zip(order, [*order[1:], None], strict=True):
        node, listen = launch.nodes[index], None
        if following is not None:
            host = node.direct_addresses.get(launch.nodes[following].name, node.address)
            listen = Address(host=host, port=found[index].free_port)
        jobs[index] = ModelJob(
            kind="share", model=pinned, upstream=upstream, upstream_name=upstream_name, listen=listen
        )
        upstream, upstream_name = listen, node.name
    return jobs


def _require_equal_sizes(launch: Launch, found: dict[int, ModelOutcome]) -> None:
    for index, outcome in found.items():
        if outcome.size_bytes != found[0].size_bytes:
            message = f"its {launch.layout.model} differs in size from the one on {launch.nodes[0].name}"
            raise FailedError(Failure(node=launch.nodes[index].name, message=message))
