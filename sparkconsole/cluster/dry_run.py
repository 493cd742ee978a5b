"""What each node would run, worked out without contacting any."""

from pathlib import Path

from sparkconsole.cluster.nodes import Nodes
from sparkconsole.layout.hosts import LOCAL
from sparkconsole.layout.memory import Choice
from worker.drivers.base import Command, Placement
from worker.drivers.fabric import NodeFabric
from worker.drivers.launching import endpoint_host, engine_command
from worker.protocol import Endpoint, Launch, LaunchNode

STAND_IN_PORT = 29500


def dry_run(choice: Choice, nodes: Nodes) -> dict[str, Command]:
    """What only a node can tell is stood in for: names for addresses, and the model's id for its folder."""
    layout = choice.layout
    is_local = set(layout.cluster.hosts) == {LOCAL}
    launch = Launch(
        id="",
        name=choice.name,
        layout=layout,
        nodes=[
            LaunchNode(
                name=node.name,
                address="127.0.0.1" if is_local else node.transport.hostname,
                python=node.python,
            )
            for node in nodes
        ],
        secret="<secret>",
        head_is_remote=layout.cluster.hosts[0] != LOCAL,
    )
    has_key = layout.serve.api_key or launch.head_is_remote
    endpoint = Endpoint(
        host=endpoint_host(launch), port=layout.serve.port, api_key="<key>" if has_key else None
    )
    return {
        node.name: engine_command(
            Placement(launch, index, Path(layout.model), STAND_IN_PORT, endpoint), NodeFabric()
        )
        for index, node in enumerate(nodes)
    }
