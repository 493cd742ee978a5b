"""Checks of the fabric: who reaches whom, with what packets, through which adapters."""

import ipaddress
from collections import Counter
from collections.abc import Iterator

from sparkconsole.doctor.case import Case, error, listed, note, warning
from sparkconsole.networks import ROUTED, Network
from sparkconsole.units import scaled
from worker.drivers import driver_for
from worker.protocol import Finding, Interface

# One PCIe half of a ConnectX-7 carries about this much, whatever its port's speed.
HALF_BITS_PER_S = 100e9


def reachability(case: Case) -> Iterator[Finding]:
    fabric = case.fabric
    if len(case.nodes) > 1 and not (fabric or case.unreachable):
        addresses = "; ".join(
            f"{node.name} has {', '.join(own.address for own in node.info.interfaces if own.address)}"
            for node in case.nodes
        )
        yield error(
            case.nodes[0].name,
            f"no IPv4 network reaches all the nodes: {addresses}",
            "put them on one subnet",
        )
    for network in case.networks:
        is_missed = not fabric or (network.name != ROUTED and network.merit > fabric.common.merit)
        if network.unreached and is_missed:
            host = Counter(name for pair in network.unreached for name in pair).most_common(1)[0][0]
            others = dict.fromkeys(
                name for pair in network.unreached if host in pair for name in pair if name != host
            )
            yield warning(
                host,
                f"nothing passes between its {network.members[host].name} and "
                f"{listed(others)} on {network.name}" + (f", so the launch uses {fabric}" if fabric else ""),
                "check the cable, the switch's port and the firewall; without a switch, "
                "give each cable its own subnet",
            )


def ring(case: Case) -> Iterator[Finding]:
    """Without a switch only neighbours have a path, and NCCL joins the ranks in their order."""
    if not (case.fabric and case.fabric.is_mesh and driver_for(case.layout).uses_nccl(case.layout)):
        return
    names, cables = [node.name for node in case.nodes], [set(network.members) for network in case.fabric.rdma]

    def are_cabled(one: str, other: str) -> bool:
        return any({one, other} <= cable for cable in cables)

    gap = next(
        (pair for pair in zip(names, [*names[1:], names[0]], strict=True) if not are_cabled(*pair)), None
    )
    if not gap:
        return
    order = names[:1]
    while following := next(
        (name for name in names if name not in order and are_cabled(order[-1], name)), None
    ):
        order.append(following)
    is_ring = len(order) == len(names) and are_cabled(order[-1], order[0])
    fix = (
        f"list the hosts along the cables: {', '.join(order)}"
        if is_ring
        else "close the ring with a cable, or use a switch"
    )
    yield warning(gap[0], f"no cable leads from it to {gap[1]}, the next node", fix)


def mtu(case: Case) -> Iterator[Finding]:
    for network in case.fabric.in_use if case.fabric else ():
        largest = max(own.mtu for own in network.members.values())
        others = listed(name for name, own in network.members.items() if own.mtu == largest)
        for name, own in network.members.items():
            if own.mtu != largest:
                fix = f"set `mtu: {largest}` for it in netplan"
                yield warning(name, f"its {own.name} has an MTU of {own.mtu}, and {others} of {largest}", fix)
        for name, other in network.drops_large_packets:
            yield warning(
                name,
                f"small packets reach {other} on {network.name}, and those of {network.mtu} bytes are lost",
                f"raise the MTU of the switch's ports above {network.mtu}, or set 1500 on the nodes",
            )


def gid(case: Case) -> Iterator[Finding]:
    for node in case.machines:
        # InfiniBand's own interfaces have no RoCE table.
        adapters = [own for own in _adapters(case, node.name) if not own.name.startswith("ib")]
        for own in adapters:
            if own.gid_index is None:
                yield warning(
                    node.name,
                    f"{own.rdma_device} has no RoCE v2 GID for {own.ip}, so NCCL may hang",
                    f"take {own.name} down and up again, or reboot",
                )
        if len({own.gid_index for own in adapters} - {None}) > 1:
            indices = ", ".join(f"{own.rdma_device} {own.gid_index}" for own in adapters)
            yield note(
                node.name,
                f"its adapters have different GID indices ({indices}), so NCCL is left to choose",
                "if NCCL hangs at the start, reboot it, which numbers them afresh",
            )


def pcie(case: Case) -> Iterator[Finding]:
    """A GB10's port is two interfaces, each behind its own PCIe link."""
    for node in case.machines if len(case.machines) > 1 else ():
        adapters = [own for own in node.info.interfaces if own.rdma_device]
        subnets = [own.address and ipaddress.ip_interface(own.address).network for own in adapters]
        own_subnet = "give it an address in netplan, on a subnet that no other interface of this node is on"
        for at, own in enumerate(adapters):
            if not own.address:
                yield warning(
                    node.name, f"{own.name} is cabled but has no address, so it carries nothing", own_subnet
                )
            elif (first := adapters[subnets.index(subnets[at])]).name != own.name:
                yield warning(
                    node.name,
                    f"{own.name} is on the subnet of {first.name}, so only one of them is used",
                    own_subnet,
                )
            bus = (own.pcie_lanes or 0) * (own.pcie_transfers_per_s or 0)
            if 0 < bus < min(own.bits_per_s or 0, HALF_BITS_PER_S):
                yield warning(
                    node.name,
                    f"{own.name} has {own.pcie_lanes} PCIe lanes, "
                    f"good for {scaled(bus, 'b/s')} of its {scaled(own.bits_per_s, 'b/s')}",
                    "switch the node off and on with its cables in place; move a card to a wider slot",
                )


def _adapters(case: Case, node: str) -> list[Interface]:
    networks: list[Network] = case.fabric.rdma if case.fabric else []
    return [network.members[node] for network in networks if node in network.members]
