"""What follows from the nodes' answers to the survey."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from launcher.distributed.network import GLOO, NCCL, is_loopback
from launcher.doctor.folder import Order, Scratch
from launcher.doctor.report import Diagnosis, NodeFacts, failed, listed, ok, warning
from launcher.runs.plan import Topology

SHARE_IT = (
    "Put `output` on a file system that all nodes mount and can write to, such as the site's "
    "scratch. A container must bind it."
)
_SAME_ENVIRONMENT = (
    "Use one environment or image that lies on a shared file system, and name its interpreter in "
    "slurm.python. Look for packages in a node's own folders, such as through PYTHONPATH."
)
_SHOWN = ("launcher", "torch", "transformers", "peft", "deepspeed")


def of_survey(
    nodes: list[NodeFacts], scratch: Scratch, order: Order, topology: Topology
) -> Iterator[Diagnosis]:
    pythons = listed(dict.fromkeys(node.python for node in nodes))
    yield ok("python", f"{pythons} starts on {listed(node.name for node in nodes)}.")
    yield _versions(nodes, order)
    yield (folder := _folder(nodes, scratch, order))
    if folder.passed:
        yield _locks(nodes)
    yield _interface(nodes)
    for_cpus = [node for node in nodes if node.versions["torch"] and not node.gpu_build]
    if topology.gpus and for_cpus:
        yield failed(
            "devices",
            f"The job has GPUs, but torch {for_cpus[0].versions['torch']} on "
            f"{listed(node.name for node in for_cpus)} is a CPU build.",
            f"Install a CUDA or ROCm build of torch for {for_cpus[0].python}, or name an "
            "interpreter or image that has one in slurm.python.",
        )


def _grouped(values: Iterable[tuple[NodeFacts, str | None]]) -> dict[str, str]:
    """Each value but None, with the nodes that have it."""
    names = defaultdict(list)
    for node, value in values:
        if value:
            names[value].append(node.name)
    return {value: listed(group) for value, group in names.items()}


def _versions(nodes: list[NodeFacts], order: Order) -> Diagnosis:
    first, differences = nodes[0].versions, []
    for package in first:
        groups = _grouped((node, node.versions.get(package) or "missing") for node in nodes)
        if len(groups) > 1:
            where = listed(f"{version} on {names}" for version, names in groups.items())
            differences.append(f"{package} is {where}.")
    if first["launcher"] != order.launcher and not differences:
        differences.append(f"launcher is {first['launcher']} in the job and {order.launcher} here.")
    if differences:
        return failed("versions", " ".join(differences), _SAME_ENVIRONMENT)
    if missing := [package for package, version in first.items() if version is None]:
        return failed(
            "versions",
            f"{nodes[0].python} lacks {listed(missing, 9)}.",
            "Install the launcher there with all that training needs, or name an interpreter or "
            "image that has it in slurm.python.",
        )
    shown = ", ".join(f"{name} {first[name]}" for name in ("Python", *_SHOWN) if name in first)
    return ok("versions", shown + (", equal on all nodes." if len(nodes) > 1 else "."))


def _folder(nodes: list[NodeFacts], scratch: Scratch, order: Order) -> Diagnosis:
    place, written = scratch.path.parent, {path.name for path in scratch.written.iterdir()}
    problems = _grouped(
        (node, node.folder_problem or (None if str(n) in written else "wrote to its own copy of"))
        for n, node in enumerate(nodes)
    )
    if problems:
        said = (f"{names} {problem} {place}." for problem, names in problems.items())
        return failed("folder", " ".join(said), SHARE_IT)
    for key, path in order.folders.items():
        if blind := [node.name for node in nodes if key in node.unseen]:
            fix = SHARE_IT.replace("output", key)
            return failed("folder", f"{listed(blind)} cannot see {path} ({key}).", fix)
    who = "Every node" if len(nodes) > 1 else nodes[0].name
    return ok("folder", f"{who} reads, writes and renames in {place}.")


def _locks(nodes: list[NodeFacts]) -> Diagnosis:
    if blind := [node.name for node in nodes if not node.sees_lock]:
        return warning(
            "locks",
            f"A lock that is held on {nodes[0].name} does not count on {listed(blind)}.",
            "Do not give two commands for one run at the same moment, or put `output` on another "
            "file system.",
        )
    message = "A lock holds" + (" across the nodes." if len(nodes) > 1 else ".")
    for cause, names in _grouped((node, node.no_flock) for node in nodes).items():
        message += f" Lease files stand in for flock on {names}, as {cause}."
    return ok("locks", message)


def _interface(nodes: list[NodeFacts]) -> Diagnosis:
    if problem := next((node.interface_problem for node in nodes if node.interface_problem), None):
        return failed("interface", problem, network_fix(nodes))
    if len(nodes) == 1:
        return ok("interface", "One node needs none.")
    return ok("interface", f"Every node has one to use. {_candidates(nodes)}")


def _candidates(nodes: list[NodeFacts]) -> str:
    """An interface can join the nodes only if each has it, with an address of its own."""
    usable = [
        f"{name} ({address} on {nodes[0].name})"
        for name, address in nodes[0].interfaces.items()
        if not is_loopback(address)
        and len({node.interfaces.get(name) for node in nodes} - {None}) == len(nodes)
    ]
    return f"All have {listed(usable, 8)}." if usable else "They share no interface's name."


def network_fix(nodes: list[NodeFacts]) -> str:
    named = listed(name for name in (GLOO, NCCL) if name in nodes[0].variables)
    if len(nodes) == 1:
        return f"The ranks of one node need no network, so leave out {GLOO} and {NCCL}."
    also = f", and correct or remove {named}" if {GLOO, NCCL} & nodes[0].variables.keys() else ""
    return f"Set slurm.interface to a network that joins the nodes{also}. {_candidates(nodes)}"
