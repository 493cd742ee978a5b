"""What every engine's launch has in common: the endpoint, the fabric's variables, the user's own."""

from worker.drivers import driver_for
from worker.drivers.base import Command, Placement
from worker.drivers.fabric import NodeFabric
from worker.protocol import Launch


def endpoint_host(launch: Launch) -> str:
    return launch.layout.serve.host or ("0.0.0.0" if launch.head_is_remote else "127.0.0.1")


def engine_command(placement: Placement, fabric: NodeFabric) -> Command:
    layout = placement.launch.layout
    command = driver_for(layout).command(placement)
    env = {**fabric.defaults, **command.env, **layout.runtime.env, **fabric.overrides}
    return Command(command.argv, {name: value for name, value in env.items() if value is not None})
