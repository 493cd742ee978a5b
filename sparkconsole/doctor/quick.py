"""The checks that run before every start."""

from sparkconsole.doctor import hosts, links, resources, supplies
from sparkconsole.doctor.case import Case, Check

QUICK: tuple[Check[Case], ...] = (
    Check("ssh", hosts.ssh),
    Check("versions", hosts.versions, is_lasting=True),
    Check("updates", hosts.updates),
    Check("clocks", hosts.clocks),
    Check("kernel", hosts.kernel, is_lasting=True),
    Check("lingering", hosts.lingering, is_lasting=True),
    Check("hardware", resources.hardware, is_lasting=True),
    Check("numa", resources.numa, is_lasting=True),
    Check("memory", resources.memory),
    Check("leftovers", resources.leftovers),
    Check("ports", resources.ports),
    Check("disk", supplies.disk),
    Check("model", supplies.model),
    Check("container", supplies.container),
    Check("program", supplies.program),
    Check("answer", supplies.answer),
    Check("reachability", links.reachability, is_lasting=True),
    Check("ring", links.ring, is_lasting=True),
    Check("mtu", links.mtu, is_lasting=True),
    Check("gid", links.gid, is_lasting=True),
    Check("pcie", links.pcie, is_lasting=True),
)
