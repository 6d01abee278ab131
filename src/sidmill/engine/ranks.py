"""Collective operations between the processes of one run. With one process, they do nothing."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def rank_share(count: int) -> slice:
    """This rank's part of `count` items. The parts cover each item once, in rank order, with no padding."""
    return slice(count * rank() // world_size(), count * (rank() + 1) // world_size())


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum of every rank's `tensor`. All ranks must call it at the same point. No gradient flows through the sum."""
    total = tensor.detach()
    if world_size() > 1:
        total = total.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
    return total


def gather_over_ranks(tensor: Tensor) -> Tensor:
    """Every rank's `tensor`, joined along the first axis in rank order. Their lengths may differ."""
    if world_size() == 1:
        return tensor.detach()
    parts: list[Any] = [None] * world_size()
    dist.all_gather_object(parts, tensor.detach().cpu().clone())
    return torch.cat(parts).to(tensor.device)


def broadcast(value: T) -> T:
    """Rank 0's `value`, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0]


def on_any_rank(flags: list[bool]) -> list[bool]:
    """For each flag, whether it is true on any rank."""
    return flags if world_size() == 1 else sum_over_ranks(torch.tensor(flags, dtype=torch.int32)).bool().tolist()


@torch.no_grad()
def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` with rank 0's, in one message per type."""
    if world_size() == 1:
        return
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        by_type.setdefault(tensor.dtype, []).append(tensor)
    for group in by_type.values():
        flat = torch.cat([tensor.flatten() for tensor in group])
        dist.broadcast(flat, src=0)
        for tensor, part in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
            tensor.copy_(part.view_as(tensor))


def sum_gradients(parameters: list[torch.nn.Parameter]) -> None:
    """Sum gradients over the ranks, in one message. A parameter that no rank used keeps no gradient.

    Unlike torch's DistributedDataParallel wrapper, this lets a recipe call any of its modules, leave some unused,
    and run backward as often as it likes. The price is that the exchange does not overlap with backward.
    """
    if not parameters:
        return
    used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.float32, device=parameters[0].device)
    flat = torch.cat([*((torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters), used])
    dist.all_reduce(flat)
    *gradients, users = flat.split([*(p.numel() for p in parameters), len(parameters)])
    for parameter, gradient, count in zip(parameters, gradients, users.tolist(), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(gradient.view_as(parameter)) if count else None
