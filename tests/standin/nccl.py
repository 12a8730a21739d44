"""gloo stands in for NCCL, which takes only device tensors, and allocates for each collective at its first use."""

from types import SimpleNamespace

import torch.distributed as dist
from torch.distributed import device_mesh

from standin.storages import on_device, use
from standin.streams import DeviceError, counts, thread

BUFFER_BYTES = 2**28
state = SimpleNamespace(backend="", host_groups=set(), buffers=set())


def collective(name, group, tensors):
    group = group or dist.group.WORLD
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    if state.backend == "nccl" and group.group_name not in state.host_groups:
        if not all(map(on_device, tensors)):
            raise DeviceError(f"{name} gives NCCL a host tensor")
        if group.size() > 1:
            state.buffers.add((group.group_name, "_".join(name.split("_")[:2])))
    if any(map(on_device, tensors)):
        counts["collectives"] += 1
        use(name, tensors[1:], tensors[:1], thread.stream)


def install():
    start_group = dist.init_process_group
    new_group = dist.new_group

    def with_gloo_for_nccl(backend, *args, **kwargs):
        vars(state).update(backend=backend, host_groups=set(), buffers=set())
        start_group("gloo" if backend == "nccl" else backend, *args, **kwargs)

    def noting_host_groups(*args, **kwargs):
        group = new_group(*args, **kwargs)
        if kwargs.get("backend") == "gloo":
            state.host_groups.add(group.group_name)
        return group

    dist.init_process_group = with_gloo_for_nccl
    dist.new_group = dist.distributed_c10d.new_group = noting_host_groups
    device_mesh.get_backend = lambda group=None: state.backend
