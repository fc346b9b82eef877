"""Where the gradients of one call of backward are to go."""

import zlib
from dataclasses import dataclass, field

import deepspeed.comm as dist
import torch
from torch import Tensor

from dsdecouple import arguments, registry
from dsdecouple.backprop.graph import Graph
from dsdecouple.errors import RankMismatchError, UnsupportedError
from dsdecouple.state import EngineState


@dataclass
class Targets:
    named: dict[EngineState, set[int]] = field(default_factory=dict)
    """Engines that take part whatever the loss reaches, with the parameters that do."""
    optional: list[EngineState] = field(default_factory=list)
    """Engines that take part, whole, if the loss reaches them."""
    tensors: list[Tensor] = field(default_factory=list)
    """Tensors that no engine trains."""
    any_tensor: bool = False
    """Every leaf that no engine trains is a target."""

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
        for state in registry.states():
            owned = wanted.keys() & state.trained.keys()
            if owned:
                state.require_driven("backward(inputs=)")
                targets.named[state] = {state.store.index_of[key] for key in owned}
                for key in owned:
                    outside.pop(key, None)
        targets.tensors = list(outside.values())
        return targets

    @classmethod
    def everything_in(cls, graph: Graph) -> "Targets":
        leaves = {id(leaf) for leaf in graph.leaves.values() if leaf.requires_grad}
        targets = cls(any_tensor=True)
        for state in registry.states():
            if not leaves.isdisjoint(state.trained):
                state.require_driven("dsdecouple.backward()")
                targets.named[state] = set(state.store.trainable())
            elif graph.reentrant and state.driven:
                targets.optional.append(state)
        return targets

    @property
    def engines(self) -> list[EngineState]:
        return [*self.named, *self.optional]

    def among(self, engines: list[EngineState], *, with_tensors: bool) -> "Targets":
        return Targets(
            {state: indices for state, indices in self.named.items() if state in engines},
            [state for state in self.optional if state in engines],
            self.tensors if with_tensors else [],
            self.any_tensor and with_tensors,
        )

    def trained_ids(self) -> set[int]:
        ids = {id(state.store.params[index]) for state, indices in self.named.items() for index in indices}
        return ids.union(*(state.trained for state in self.optional))

    def check_ranks_agree(self) -> None:
        """Ranks that reduce different parameters would corrupt each other's gradients."""
        parts = [
            (state, indices)
            for state, indices in self.named.items()
            if not indices.issuperset(state.store.trainable())
        ]
        if not parts:
            return
        engine = parts[0][0].engine
        checksum = zlib.crc32(repr([(len(state.trained), sorted(part)) for state, part in parts]).encode())
        extremes = torch.tensor([checksum, -checksum], device=engine.device)
        dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=engine.seq_data_parallel_group)
        largest, negated_smallest = extremes.tolist()
        if largest != -negated_smallest:
            raise RankMismatchError(
                "inputs differs between ranks, and no gradient has changed. "
                "Give every rank the same parameters of each engine."
            )

    def check_shared_parameters(self) -> None:
        """One `.grad` cannot be divided by two engines' accumulation steps."""
        engines = self.engines
        for position, state in enumerate(engines):
            for other in engines[:position]:
                shared = state.trained.keys() & other.trained.keys()
                if shared and accumulation_steps(state) != accumulation_steps(other):
                    name = min(state.name_of(state.trained[key]) for key in shared)
                    raise UnsupportedError(
                        f"Two engines with different gradient_accumulation_steps both optimize {name}. "
                        "Give them the same, or give the parameter to one optimizer only."
                    )


def accumulation_steps(state: EngineState) -> int:
    return int(state.engine.gradient_accumulation_steps())
