"""One node's NCCL and Gloo settings, worked out from its own interfaces at every launch."""

from dataclasses import dataclass, field

from worker.protocol import Interface, Launch

GID_INDEX = "NCCL_IB_GID_INDEX"
SOCKET_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
PER_NODE_VARIABLES = (GID_INDEX, "NCCL_IB_HCA", *SOCKET_VARIABLES)
RDMA_SETTINGS = {"NCCL_IB_DISABLE": "0", "NCCL_CROSS_NIC": "1"}
# Each cable of a mesh is a subnet of its own, which NCCL must be told to mind.
MESH_SETTINGS = {"NCCL_IB_SUBNET_AWARE_ROUTING": "1", "NCCL_IB_MERGE_NICS": "0", "NCCL_NET_PLUGIN": "none"}


@dataclass
class NodeFabric:
    interfaces: list[Interface] = field(default_factory=list)  # that carry the launch's traffic
    defaults: dict[str, str] = field(default_factory=dict)  # give way to the layout's variables
    overrides: dict[str, str | None] = field(default_factory=dict)  # replace them, or with None remove them
    warnings: list[str] = field(default_factory=list)


def resolve_fabric(launch: Launch, index: int, interfaces: list[Interface]) -> NodeFabric:
    node = launch.nodes[index]
    own = [interface for interface in interfaces if interface.ip == node.address][:1]
    rdma = [
        interface
        for interface in interfaces
        if interface.rdma_device and interface.subnet in node.rdma_networks
    ]
    direct = [interface for interface in interfaces if interface.ip in node.direct_addresses.values()]
    fabric = NodeFabric(
        [*own, *rdma, *direct], {name: each.name for name in SOCKET_VARIABLES for each in own}
    )
    if rdma:
        devices = dict.fromkeys(str(interface.rdma_device) for interface in rdma)
        # The `=` asks NCCL for these exact names rather than for prefixes.
        fabric.defaults |= {"NCCL_IB_HCA": "=" + ",".join(devices), **RDMA_SETTINGS}
        fabric.defaults |= MESH_SETTINGS if launch.is_mesh else {}
        _resolve_gid(fabric, rdma, launch.layout.runtime.env.get(GID_INDEX))
    return fabric


def _resolve_gid(fabric: NodeFabric, rdma: list[Interface], pinned: str | None) -> None:
    """An index that is right on one node hangs another. Where a node's adapters disagree, NCCL chooses."""
    indices = {interface.gid_index for interface in rdma}
    if indices == {None}:
        return
    own = fabric.overrides[GID_INDEX] = str(indices.pop()) if len(indices) == 1 else None
    if pinned is not None and pinned != own:
        instead = f"its own index is {own}" if own else "its adapters disagree, so NCCL chooses"
        fabric.warnings.append(f"the layout's {GID_INDEX}={pinned} is not used: {instead}")
