"""How each master's gradient reaches an optimizer that steps flat tensors, with the fewest copies."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from torch import Tensor

from dsdecouple.backend.store import Store
from dsdecouple.devices import device_of
from dsdecouple.shards import Master, Step


class Handover(NamedTuple):
    """The gradient of a batch of masters, each of which is in one of the two."""

    gradients: dict[Master, Tensor]
    """What is to be the `.grad` of these masters."""
    shortcuts: list[Step]
    """Steps of the others, which read the shards as they are."""


def hand_over(store: Store, batch: Sequence[Master], unobserved: Container[Master] = ()) -> Handover:
    """Give each master its gradient: a copy, unless it is `unobserved`, so that no code sees its `.grad`."""
    buffer, lent, shortcuts, copied = store.gradients, {}, [], []
    for master in batch:
        if master not in unobserved:
            copied.append(master)
            continue
        shards, optimizer = buffer.shards_of(master), store.masters.optimizer_of(master)
        if step := store.masters.fused_step(master, shards):
            shortcuts.append(step)
        elif (gradient := buffer.lend(master)) is not None:
            lent[master] = gradient
        elif step := device_of(master.tensor).piecewise_step(optimizer, master, shards):
            shortcuts.append(step)
        else:
            copied.append(master)
    copies = dict(zip(copied, buffer.of(copied), strict=True))
    for master, gradient in copies.items():
        if master in unobserved:
            buffer.adopt(master, gradient)
    return Handover(lent | copies, shortcuts)
