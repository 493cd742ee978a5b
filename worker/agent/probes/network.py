"""Network interfaces, their RDMA devices, and the bytes that cross them."""

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from worker.agent.probes.files import read_int, read_text
from worker.agent.probes.rates import Rate
from worker.protocol import Interface

RDMA_WORD_BYTES = 4


def find_interfaces(root: Path) -> list[Interface]:
    """Those with a link. One that is cabled but not set up has no address."""
    rdma_devices = {path.name: path.parents[2] for path in root.glob("sys/class/infiniband/*/device/net/*")}
    addresses = psutil.net_if_addrs()
    interfaces = []
    for name, stats in psutil.net_if_stats().items():
        if not stats.isup:
            continue
        folder, rdma = root / "sys/class/net" / name, rdma_devices.get(name)
        megabits = read_int(folder / "speed") or 0
        own: list[ipaddress.IPv4Interface | None] = [
            ipaddress.IPv4Interface(f"{address.address}/{address.netmask or 32}")
            for address in addresses.get(name, [])
            if address.family == socket.AF_INET
        ]
        interfaces += [
            Interface(
                name=name,
                address=str(address) if address else None,
                bits_per_s=megabits * 1e6 if megabits > 0 else None,
                mtu=stats.mtu,
                is_wireless=(folder / "wireless").exists(),
                rdma_device=rdma.name if rdma else None,
                gid_index=_gid_index(rdma, address.ip) if rdma and address else None,
            )
            for address in own or [None]
        ]
    return interfaces


def _gid_index(device: Path, address: ipaddress.IPv4Address) -> int | None:
    """The RoCE v2 entry for this IPv4 address. It is usually 3, but differs between nodes and boots."""
    wanted = ipaddress.IPv6Address(f"::ffff:{address}").packed.hex()
    for gid in sorted(device.glob("ports/1/gids/*"), key=lambda path: int(path.name)):
        is_ours = (read_text(gid) or "").replace(":", "") == wanted
        if is_ours and read_text(device / "ports/1/gid_attrs/types" / gid.name) == "RoCE v2":
            return int(gid.name)
    return None


@dataclass(frozen=True)
class Traffic:
    tx_bits_per_s: float | None = None
    rx_bits_per_s: float | None = None


class LinkMeter:
    """Adds RDMA to TCP: RoCE bypasses the kernel, so an interface's own counters never see it."""

    def __init__(self, root: Path, interfaces: list[Interface]) -> None:
        self._names = {interface.name for interface in interfaces}
        self._rdma_counters = {
            root / "sys/class/infiniband" / interface.rdma_device / "ports/1/counters"
            for interface in interfaces
            if interface.rdma_device
        }
        self._sent, self._received = Rate(), Rate()

    def read(self, now: float) -> Traffic:
        kernel = psutil.net_io_counters(pernic=True, nowrap=False)
        own = {name: kernel[name] for name in self._names & kernel.keys()}
        sent = {name: 8 * counts.bytes_sent for name, counts in own.items()} | self._rdma_bits(
            "port_xmit_data"
        )
        received = {name: 8 * counts.bytes_recv for name, counts in own.items()} | self._rdma_bits(
            "port_rcv_data"
        )
        return Traffic(self._sent.update(sent, now), self._received.update(received, now))

    def _rdma_bits(self, counter: str) -> dict[str, int]:
        words = {str(folder): read_int(folder / counter) for folder in self._rdma_counters}
        return {name: 8 * RDMA_WORD_BYTES * count for name, count in words.items() if count is not None}
