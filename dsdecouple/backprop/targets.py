"""Where the gradients of one call of backward are to go."""

import itertools
import zlib
from dataclasses import dataclass, field

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple import arguments
from dsdecouple.backend import parallelism
from dsdecouple.backprop.graph import Graph
from dsdecouple.errors import RankMismatchError, UnsupportedError
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller


@dataclass
class Targets:
    """The engines, parameters and other tensors that get a gradient from one backward."""

    named: dict[Controller, set[int]] = field(default_factory=dict)
    """Engines that take part whatever the loss reaches, with the parameters that do."""
    optional: list[Controller] = field(default_factory=list)
    """Engines that take part, whole, if the loss reaches them."""
    tensors: list[Tensor] = field(default_factory=list)
    """Tensors that no engine trains."""
    any_tensor: bool = False
    """Whether every leaf that no engine trains is a target."""

    @classmethod
    def from_inputs(cls, inputs: object) -> "Targets":
        wanted: dict[int, Tensor] = {}
        for tensor, listed in arguments.tensors("inputs", inputs):
            if tensor.requires_grad:
                wanted[id(tensor)] = tensor
            elif listed and not isinstance(tensor, torch.nn.Parameter):
                raise ValueError(
                    "inputs has a tensor that does not require a gradient. Call requires_grad_() on it "
                    "before the forward, or leave it out."
                )
        if not wanted:
            raise ValueError(
                "inputs is empty, or all of its parameters are frozen. Name what is to get a gradient, "
                "or leave inputs out."
            )
        targets, outside = cls(), dict(wanted)
        for controller in registry.controllers():
            owned = wanted.keys() & controller.trained.keys()
            if owned:
                controller.require_supported("backward(inputs=)")
                targets.named[controller] = {controller.store.index_of[key] for key in owned}
                for key in owned:
                    outside.pop(key, None)
        targets.tensors = list(outside.values())
        return targets

    @classmethod
    def of_engine(cls, controller: Controller) -> "Targets":
        return cls({controller: set(controller.store.trainable())}, any_tensor=True)

    @classmethod
    def everything_in(cls, graph: Graph) -> "Targets":
        leaves = {id(leaf) for leaf in graph.leaves.values() if leaf.requires_grad}
        targets = cls(any_tensor=True)
        reached = {each for each in registry.controllers() if not leaves.isdisjoint(each.trained)}
        for controller in registry.controllers():
            if controller in reached or _follows_a_sibling(controller, reached):
                controller.require_supported("dsdecouple.backward()")
                targets.named[controller] = set(controller.store.trainable())
            elif graph.reentrant and controller.is_supported:
                targets.optional.append(controller)
        return targets

    @property
    def engines(self) -> list[Controller]:
        return [*self.named, *self.optional]

    def among(self, engines: list[Controller], *, with_tensors: bool) -> "Targets":
        return Targets(
            {controller: indices for controller, indices in self.named.items() if controller in engines},
            [controller for controller in self.optional if controller in engines],
            self.tensors if with_tensors else [],
            self.any_tensor and with_tensors,
        )

    def trained_ids(self) -> set[int]:
        ids = {
            id(controller.store.params[index])
            for controller, indices in self.named.items()
            for index in indices
        }
        return ids.union(*(controller.trained for controller in self.optional))

    def check_ranks_agree(self) -> None:
        """Raise if `inputs` differs between ranks, whose reductions would corrupt the gradients."""
        parts = [(each, part) for each, part in self.named.items() if set(each.store.trainable()) - part]
        if not parts:
            return
        engine = parts[0][0].engine
        checksum = zlib.crc32(repr([(len(each.trained), sorted(part)) for each, part in parts]).encode())
        extremes = torch.tensor([checksum, -checksum], device=engine.device)
        dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=parallelism.all_ranks(engine))
        largest, negated_smallest = extremes.tolist()
        if largest != -negated_smallest:
            raise RankMismatchError(
                "inputs differs between ranks, and no gradient has changed. "
                "Give every rank the same parameters of each engine."
            )

    def check_shared_parameters(self) -> None:
        """Refuse a parameter of two engines with different accumulation steps.

        One `.grad` cannot take both.
        """
        for first, second in itertools.combinations(self.engines, 2):
            shared = first.trained.keys() & second.trained.keys()
            if shared and first.backend.accumulation_steps != second.backend.accumulation_steps:
                name = min(second.name_of(second.trained[key]) for key in shared)
                raise UnsupportedError(
                    f"Two engines with different gradient_accumulation_steps both optimize {name}. "
                    "Give them the same, or give the parameter to one optimizer only."
                )


def _follows_a_sibling(controller: Controller, reached: set[Controller]) -> bool:
    """Whether an engine must join because another engine of its model is reached.

    Another rank may have used this engine's part of the model.
    """
    if reached.isdisjoint(controller.siblings) or not controller.is_supported:
        return False
    store = controller.store
    return (
        store.reduction.reduces_zeros and controller.engine.seq_dp_world_size > 1 and bool(store.trainable())
    )
