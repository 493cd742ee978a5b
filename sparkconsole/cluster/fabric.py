"""Which addresses the nodes of a launch use with each other."""

import ipaddress
from collections.abc import Sequence

from worker.errors import SparkError
from worker.protocol import Interface, NodeInfo


def choose_addresses(nodes: Sequence[NodeInfo]) -> list[str]:
    """Each node's address on the fastest network that all of them are on."""
    machines = {node.machine for node in nodes}
    if len(machines) == 1:
        return ["127.0.0.1"] * len(nodes)
    networks = [
        {ipaddress.ip_interface(own.address).network: own for own in node.interfaces if own.address}
        for node in nodes
    ]
    shared = [
        [own[network] for own in networks]
        for network in networks[0]
        if all(network in own for own in networks)
    ]
    # Loopback and Docker's bridge have the same address on every node, and lead nowhere.
    usable = [members for members in shared if len({member.ip for member in members}) == len(machines)]
    if not usable:
        raise SparkError("the nodes have no IPv4 network in common")
    return [str(member.ip) for member in max(usable, key=_merit)]


def _merit(members: list[Interface]) -> tuple[bool, float]:
    return not any(member.is_wireless for member in members), min(
        member.bits_per_s or 0 for member in members
    )
