"""A GB10 as its kernel and NVML show it."""

import socket
from types import SimpleNamespace

import psutil
import pynvml

PORTS = {"enp1s0f0np0": "rocep1s0f0", "enP2p1s0f0np0": "roceP2p1s0f0"}
QUERIES = (
    "Name",
    "MemoryInfo",
    "PowerUsage",
    "UtilizationRates",
    "Temperature",
    "ClockInfo",
    "PcieThroughput",
    "EnforcedPowerLimit",
    "ComputeRunningProcesses",
)
MEMINFO = "MemTotal: 127600748 kB\nMemFree: 1000 kB\nMemAvailable: 118566368 kB\nHugePages_Free: 0\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def fake_nvml(monkeypatch, *gpus):
    """Each GPU is a dict of the queries that it answers. Any other is not supported."""

    def query(name):
        def answer(gpu, *_):
            if name not in gpu:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return gpu[name]

        return answer

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(gpus))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: gpus[index])
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "580.95.05")
    for name in QUERIES:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", query(name))


GB10 = {
    "Name": "NVIDIA GB10",
    "PowerUsage": 11170,
    "UtilizationRates": SimpleNamespace(gpu=0),
    "Temperature": 35,
}


def fake_gb10(root, monkeypatch, number=1, gid_indices=(3, 3)):
    """Node `number`, with one cable, which shows as two interfaces on two subnets."""
    fake_nvml(monkeypatch, GB10)
    write(root, {"proc/meminfo": MEMINFO, "sys/class/net/enP7s7/speed": 10_000})
    addresses = {"enP7s7": f"192.0.2.{number}"}
    for half, ((name, device), index) in enumerate(zip(PORTS.items(), gid_indices, strict=True)):
        addresses[name] = f"198.18.{half}.{number}"
        mapped = f"0000:0000:0000:0000:0000:ffff:c612:{half:02x}{number:02x}"
        port = f"sys/class/infiniband/{device}/ports/1"
        write(
            root,
            {
                f"sys/class/net/{name}/speed": 200_000,
                f"sys/class/net/{name}/device/uevent": f"PCI_SLOT_NAME=000{2 * half}:01:00.0",
                f"sys/class/infiniband/{device}/device/net/{name}/mtu": 9000,
            },
        )
        for at, gid, kind in (
            (1, "fe80" + ":0000" * 7, "RoCE v2"),
            (2, mapped, "IB/RoCE v1"),
            (index, mapped, "RoCE v2"),
        ):
            write(root, {f"{port}/gids/{at}": gid, f"{port}/gid_attrs/types/{at}": kind})
        write(root, {f"{port}/counters/port_xmit_data": 0, f"{port}/counters/port_rcv_data": 0})
    traffic = {name: SimpleNamespace(bytes_sent=0, bytes_recv=0) for name in addresses}
    listed = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.255.255.0")]
        for name, address in addresses.items()
    }
    monkeypatch.setattr(
        psutil, "net_if_stats", lambda: {name: SimpleNamespace(isup=True, mtu=1500) for name in addresses}
    )
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(psutil, "net_io_counters", lambda **_: traffic)
    return SimpleNamespace(traffic=traffic, addresses=listed)
