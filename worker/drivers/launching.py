"""What every engine's launch has in common: the endpoint, the fabric's variables, the user's own."""

from worker.drivers import driver_for
from worker.drivers.base import Command, Placement
from worker.protocol import Interface, Launch


def endpoint_host(launch: Launch) -> str:
    return launch.layout.serve.host or ("0.0.0.0" if launch.head_is_remote else "127.0.0.1")


def fabric_interfaces(launch: Launch, index: int, interfaces: list[Interface]) -> list[Interface]:
    """The interface with this node's launch address, and after it those that RDMA may use."""
    address = launch.nodes[index].address
    own = [interface for interface in interfaces if interface.ip == address]
    if address.startswith("127."):
        return own
    return own + [other for other in interfaces if other.rdma_device and other.address and other not in own]


def engine_command(placement: Placement, interfaces: list[Interface]) -> Command:
    layout = placement.launch.layout
    command = driver_for(layout).command(placement)
    fabric = (
        dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interfaces[0].name) if interfaces else {}
    )
    return Command(command.argv, {**fabric, **command.env, **layout.runtime.env})
