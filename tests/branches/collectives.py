"""The ways in which a backward can make a collective. Each function gives the ranks' sum, or their rows."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional
from torch.distributed import DeviceMesh, distributed_c10d
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard


def both_ways(total):
    """A sum over the ranks is its own gradient."""

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(_context, x):
            return total(x.clone())

        backward = forward

    return Sum.apply


def world():
    return dist.group.WORLD


def repeated(x):
    return x.repeat(dist.get_world_size())


def summed(rows):
    return rows.view(dist.get_world_size(), -1).sum(0)


def by_the_group(x):
    world().allreduce([x]).wait()
    return x


def coalesced(x):
    with distributed_c10d._coalescing_manager():
        for half in x.chunk(2):
            dist.all_reduce(half)
    return x


def after_a_barrier(x):
    dist.barrier()
    dist.all_reduce(x)
    return x


def redistributed(x):
    mesh = DeviceMesh.from_group(world(), x.device.type)
    whole = DTensor.from_local(x, mesh, [Shard(0)]).redistribute(placements=[Replicate()])
    return summed(whole.to_local(grad_placements=[Partial()]))


def functional_sum(x):
    return functional.all_reduce(x, "sum", world())


def compiled(x):
    return torch.compile(gathered, backend="aot_eager")(x)


def gathered(x):
    return summed(functional.all_gather_tensor_autograd(x, 0, world()))


SUMS = {
    "all_reduce": both_ways(lambda x: functional_sum(x).wait()),
    "all_gather": gathered,
    "reduce_scatter": lambda x: functional.reduce_scatter_tensor_autograd(repeated(x), "sum", 0, world()),
    "all_to_all": lambda x: summed(functional.all_to_all_single_autograd(repeated(x), None, None, world())),
    "awaited later": both_ways(functional_sum),
    "dtensor": redistributed,
    "compiled": compiled,
    "distributed.nn": torch.distributed.nn.functional.all_reduce,
    "group": both_ways(by_the_group),
    "coalesced": both_ways(coalesced),
    "barrier": both_ways(after_a_barrier),
}
