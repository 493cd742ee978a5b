"""Which networks the nodes of a launch use with each other: a cable, a switch or a mesh."""

import ipaddress
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from sparkconsole.cluster.node import Node
from sparkconsole.cluster.nodes import on_each
from sparkconsole.units import scaled
from worker.errors import SparkError
from worker.protocol import Interface, LaunchNode, Reach, Reached

SLOW_BITS_PER_S = 10e9
ROUTED = "the addresses that SSH uses"


@dataclass(frozen=True)
class Network:
    name: str
    members: dict[str, Interface]  # by node
    carries_ssh: bool = False

    @property
    def bits_per_s(self) -> float | None:
        return min(member.bits_per_s or 0 for member in self.members.values()) or None

    @property
    def is_wireless(self) -> bool:
        return any(member.is_wireless for member in self.members.values())

    @property
    def has_rdma(self) -> bool:
        return all(member.rdma_device for member in self.members.values())

    @property
    def merit(self) -> tuple[object, ...]:
        """Of two that are as fast, the one with jumbo frames or without the user's traffic is the fabric."""
        mtu = min(member.mtu for member in self.members.values())
        return not self.is_wireless, self.has_rdma, self.bits_per_s or 0, mtu, not self.carries_ssh

    def next_address(self, node: str) -> str:
        """Of the member after this one, going round."""
        names = list(self.members)
        return str(self.members[names[(names.index(node) + 1) % len(names)]].ip)


@dataclass(frozen=True)
class Fabric:
    common: Network  # reaches every node
    others: list[Network] = field(default_factory=list)
    has_idle_rdma: bool = False

    @property
    def rdma(self) -> list[Network]:
        networks = [network for network in (self.common, *self.others) if network.has_rdma]
        covered = {name for network in networks for name in network.members}
        return networks if covered == self.common.members.keys() else []

    @property
    def is_mesh(self) -> bool:
        return bool(self.rdma) and not self.common.has_rdma

    @property
    def bits_per_s(self) -> float | None:
        return (self.rdma or [self.common])[0].bits_per_s

    @property
    def is_slow(self) -> bool:
        if self.rdma:
            return False
        return (
            self.has_idle_rdma
            or self.common.is_wireless
            or (self.bits_per_s or SLOW_BITS_PER_S) < SLOW_BITS_PER_S
        )

    def __str__(self) -> str:
        where = f"a mesh of {len(self.rdma)} subnets" if self.is_mesh else self.common.name
        traits = [scaled(self.bits_per_s, "b/s") if self.bits_per_s else "unknown speed"]
        traits.append("RDMA" if self.rdma else "Wi-Fi" if self.common.is_wireless else "TCP")
        return f"{where} ({', '.join(traits)})"

    def place(self, name: str, python: str) -> LaunchNode:
        faster = [
            network
            for network in self.others
            if name in network.members and network.merit > self.common.merit
        ]
        direct = {
            peer: str(network.members[name].ip)
            for network in sorted(faster, key=lambda network: network.merit)
            for peer in network.members
            if peer != name
        }
        return LaunchNode(
            name=name,
            address=str(self.common.members[name].ip),
            python=python,
            direct_addresses=direct,
            rdma_networks=[network.name for network in self.rdma if name in network.members],
        )


async def find_fabric(nodes: Sequence[Node]) -> Fabric:
    if len({node.machine for node in nodes}) == 1:
        loopback = Interface(name="lo", address="127.0.0.1/8")
        return Fabric(Network("loopback", {node.name: loopback for node in nodes}))
    candidates = _shared_networks(nodes)

    async def dead_ends(node: Node) -> set[str]:
        targets = {
            network.name: network.next_address(node.name)
            for network in candidates
            if node.name in network.members
        }
        reached = (await node.ask(Reach(addresses=list(targets.values())), Reached)).addresses
        return {name for name, address in targets.items() if address not in reached}

    dead = set().union(*await on_each(nodes, "finding the fabric", dead_ends))
    working = [network for network in candidates if network.name not in dead]
    if not (complete := [network for network in working if len(network.members) == len(nodes)]):
        listing = "; ".join(
            f"{node.name} has {', '.join(own.address for own in node.info.interfaces if own.address)}"
            for node in nodes
        )
        raise SparkError(f"no IPv4 network reaches all the nodes: {listing}")
    common = max(complete, key=lambda network: (network.name != ROUTED, network.merit))
    others = [network for network in working if network is not common and network.name != ROUTED]
    return Fabric(common, others, all(any(own.rdma_device for own in node.info.interfaces) for node in nodes))


def _shared_networks(nodes: Sequence[Node]) -> list[Network]:
    members: defaultdict[str, dict[str, Interface]] = defaultdict(dict)
    for node in nodes:
        for own in node.info.interfaces:
            if own.address and not (address := ipaddress.ip_interface(own.address)).is_loopback:
                members[str(address.network)].setdefault(node.name, own)
                if own.ip == node.ssh_address:
                    members[ROUTED][node.name] = own
    machine_of = {node.name: node.machine for node in nodes}
    over_ssh = {own.ip for own in members[ROUTED].values()}
    return [
        Network(name, group, carries_ssh=any(own.ip in over_ssh for own in group.values()))
        for name, group in members.items()
        # Docker's bridge has the same address on every node, and leads nowhere.
        if len({own.ip for own in group.values()}) == len({machine_of[node] for node in group}) > 1
    ]
