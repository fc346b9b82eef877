"""What the program finds in a trained parameter's `.grad`, and what an assignment to it does.

| The gradient | `.grad` is |
|---|---|
| On ZeRO-0, with no loss scale in it, and no `Downcast` weight | torch's own |
| Under the `grads` opt-in, gathered or assigned | That plain tensor |
| Otherwise | An `Alias` of the shards |

An assigned tensor is kept in step while the program holds it. That may differ between ranks, so nothing that
they do together depends on it.
"""

import itertools
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from dsdecouple import activation
from dsdecouple.backend.engine import Backend
from dsdecouple.backend.params import (
    assign_grad,
    check_gradient,
    has_partition,
    native_grads,
    run_programs_hooks_first,
)
from dsdecouple.backend.store import Store
from dsdecouple.errors import PhaseOrderError, listing
from dsdecouple.gradients import attribute
from dsdecouple.gradients.ledger import Ledger, Selection
from dsdecouple.gradients.requests import Requests
from dsdecouple.gradients.sharded import Dropped, Gradient
from dsdecouple.overrides import overridden
from dsdecouple.state.values import Activity
from dsdecouple.weights.aliases import Alias
from dsdecouple.weights.edits import WeightEdits

_RECENT = 3  # A loop's variables let go of an assigned tensor within this many more assignments.


class Owner(Protocol):
    """What `DotGrads` needs of the controller that has it."""

    engine: Any
    backend: Backend
    store: Store
    ledger: Ledger
    weight_edits: WeightEdits
    activity: Activity
    cleanup: ExitStack

    @property
    def is_supported(self) -> bool: ...
    @property
    def is_unreadable(self) -> bool: ...
    def require_ready(self, call: str) -> None: ...
    def gradient_edited(self, *, is_assigned: bool = False) -> None: ...
    def zero_grad(self) -> None: ...


class DotGrads:
    """One engine's `.grad`, once it is driven, or while it `is_shown` in a stock loop."""

    def __init__(self, controller: Owner) -> None:
        self._controller, self._store, self._ledger = controller, controller.store, controller.ledger
        self._wholes = self._ledger.wholes
        self.is_shown = False
        self._is_providing = False
        self._gradients: dict[int, Gradient] = {}
        self._replacements = (0, 0)
        """The count of meetings, and of the replacements of gradients since the last."""
        self._cleared: set[int] = set()
        """The gradients that the program has set to None after an interrupted backward."""
        self._ledger.follow(self)

    def start(self) -> None:
        """Serve the other ranks' uses of `.grad`, and answer for this rank's. All ranks call this."""
        self._ledger.agreement.start()
        self._ledger.agreement.rendezvous.offer(self.requests)
        self.provide()

    def provide(self) -> None:
        """Answer for `.grad` until the layer's hooks come off."""
        is_torchs = self._store.masters.are_the_params and not self._store.loss_scale.active
        if not (self._is_providing or is_torchs):
            self._is_providing = True
            self._controller.cleanup.callback(self._stop, attribute.provide(self, self._store.params))

    def laid_out(self) -> None:
        """Answer again, for parameters that have other indices."""
        self._gradients = {}
        self.provide()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keep whatever the program holds of the gradient on it, across a new layout within."""
        self.store_edits(None)
        params = self._store.params
        with native_grads:
            own = {param: param.grad for param in params if self.is_native and param.grad is not None}
        wholes = {params[index]: whole for index, whole in self._wholes.tensors.items()}
        aliases = {params[index]: list(each.aliases.values()) for index, each in self._gradients.items()}
        yield
        for index in self._store.gradients.with_gradient:
            param = self._store.params[index]
            with native_grads:
                if param in own and param.grad is not None:
                    assign_grad(param, own[param].copy_(param.grad))
            if param in wholes:
                self._wholes.add(index, wholes[param])
            for alias in aliases.get(param, ()):
                alias.source.hand_aliases_to(self._gradient(index))

    def _stop(self, withdraw: Any) -> None:
        withdraw()
        self.dropping(None)
        self._is_providing = self.is_shown = False

    @cached_property
    def requests(self) -> Requests:
        return Requests(self._ledger)

    @property
    def is_native(self) -> bool:
        """Whether the program gets torch's own `.grad`. It does not where that is narrower than on DDP."""
        is_narrow = self._controller.weight_edits.has_downcast and not self._store.loss_scale.active
        return self._store.gradients.is_true_in_dot_grad and not is_narrow

    def shown(self) -> AbstractContextManager[None]:
        """Show the gradient to the program's code within an update."""
        self.start()
        return overridden(self, is_shown=True)

    # As a `Provider`.

    @property
    def is_answering(self) -> bool:
        controller, backend = self._controller, self._controller.backend
        is_at_rest = controller.activity is Activity.IDLE and not backend.is_delegating
        return is_at_rest and (self.is_shown or backend.mode.is_driven) and controller.is_supported

    def get(self, param: Tensor) -> Tensor | None:
        if self.is_native:
            with native_grads:
                return param.grad
        index = self._store.index_of[id(param)]
        if index in self._wholes.tensors and activation.is_enabled("grads"):
            return self._wholes.tensors[index]
        return self._gradient(index).alias() if self._exists(index) else None

    def set(self, param: Tensor, value: Tensor | None) -> None:
        index = self._store.index_of[id(param)]
        if value is not None:
            check_gradient(f"The .grad of {self._store.name_of(index)}", value, param)
        if self.is_native:
            assign_grad(param, value)
        elif value is None:
            self._clear(index)
        elif value is not self._wholes.tensors.get(index):
            self.assign(index, value)

    def _gradient(self, index: int) -> Gradient:
        if index not in self._gradients:
            self._gradients[index] = Gradient(self._ledger, self.requests, index, self)
        return self._gradients[index]

    def require_ready(self, call: str) -> None:
        self._controller.require_ready(call)

    def _exists(self, index: int) -> bool:
        gradients, usage = self._store.gradients, self._store.reduction.usage
        if index not in gradients.with_gradient or index in usage.unused or index in self._cleared:
            return False
        if index not in usage.in_doubt or index in usage.reached or self._controller.is_unreadable:
            return True
        if (unused := self._ledger.agreement.unused()) is not None:
            return index not in unused
        name = self._gradient(index).name
        self._controller.require_ready(f"A use of {name}")
        self.requests.reduce(name)
        return self._exists(index)

    def _clear(self, index: int) -> None:
        gradients = self._store.gradients
        if index not in gradients.with_gradient:
            return
        if self._controller.is_unreadable:
            self._cleared.add(index)
            is_last = self._cleared >= gradients.with_gradient
        else:
            self._controller.require_ready(f"An assignment to {self._gradient(index).name}")
            self.requests.allow_edits(self._gradient(index).name)
            self._ledger.drop([index])
            self._controller.gradient_edited()
            is_last = not any(map(self._exists, list(gradients.with_gradient)))
        if is_last:
            self._controller.zero_grad()

    @torch.no_grad()
    def assign(self, index: int, value: Tensor) -> None:
        self.start()
        gradient = self._gradient(index)
        if isinstance(value, Alias) and value.source is gradient and value.is_same_as(gradient.alias()):
            return
        self._controller.require_ready(f"An assignment to {gradient.name}")
        is_plain = not (isinstance(value, Alias) or has_partition(value))
        self.requests.make_room(index, gradient.name)
        self.dropping([index])
        if is_plain:
            self._ledger.overwrite({index: value})
            self._ledger.agreement.note_replaced(index, self._wholes.add(index, value))
            self._wholes.note_assigned(index)
            self._release(list(itertools.islice(reversed(self._wholes.tensors), _RECENT)))
        else:
            source = value.source if isinstance(value, Alias) else None
            self._store.gradients.ensure_gradients([index])
            gradient.alias().copy_(value.detach())
            if isinstance(source, Dropped) and source.shape == gradient.shape and value.is_contiguous():
                source.hand_aliases_to(gradient)  # It is put back.
        self._controller.gradient_edited(is_assigned=True)

    def _release(self, indices: Collection[int]) -> None:
        """Free the assigned tensors that the program has let go of."""
        if not activation.is_enabled("grads"):
            free = [at for at in indices if at != self._wholes.latest and not self._wholes.is_held(at)]
            self.store_edits(free)
            self._wholes.remove(free)

    # As the ledger's `Holder`.

    def store_edits(self, selection: Selection) -> None:
        edited = self._wholes.take_edited(selection)
        if outdated := self._store.names_of(edited.keys() & self._wholes.stale.keys()):
            raise PhaseOrderError(
                f"A tensor that is the .grad of {listing(outdated)} was edited in mid-window, where it lacks "
                "the latest backward. Call zero_grad(), and make such an edit through p.grad."
            )
        for index, digest in edited.items():
            self._ledger.agreement.note_replaced(index, digest)
        if edited and not self._store.gradients.is_reduced:
            self.requests.allow_edits("a .grad")
        if edited:
            self._ledger.overwrite({index: self._wholes.tensors[index] for index in edited})
            self._controller.gradient_edited()

    def dropping(self, selection: Selection) -> None:
        self._wholes.remove(selection)
        agreement, store = self._ledger.agreement, self._store
        meetings, count = self._replacements
        self._replacements = agreement.meetings, (count + 1 if meetings == agreement.meetings else 0)
        for index in self._gradients if selection is None else selection:
            if index in self._gradients and self._gradients[index].aliases:
                is_away = "lp_grads" in store.offloaded() or self._controller.is_unreadable
                is_readable = store.gradients.is_reduced and not (is_away or store.reduction.late)
                key = f"{self.requests.key}.{index} {self._replacements}"
                self._gradients[index].leave(key, is_readable=is_readable)

    def await_reads(self, *, completes: bool) -> None:
        """Let other ranks read `.grad` before one of the engine's methods changes the gradient."""
        if self._is_providing and self._ledger.agreement.must_meet and not self.is_native:
            (self.requests.allow_edits if completes else self.requests.await_reads)("the gradient")

    # A window.

    def show_wholes(self) -> None:
        """Note that every gradient is a plain tensor now, which a stock loop gets too."""
        self.provide()
        self.is_shown = True

    def drop_wholes(self) -> None:
        self.store_edits(None)
        self._wholes.remove(None)
        self.is_shown = False

    def zeroing(self, *, set_to_none: bool) -> None:
        """Follow a `zero_grad()`, which comes next."""
        if set_to_none:
            self.dropping(None)
        self._wholes.change(None, Tensor.zero_)
        self._cleared = set()

    def backward_began(self) -> None:
        self.store_edits(None)
        self._wholes.outdate()
        self._release(list(self._wholes.stale))
        if self._is_providing:
            run_programs_hooks_first(self._store.params)
        self.is_shown = False

    def reduced(self) -> None:
        """Give the backward's result to the tensors that the program has assigned, and still holds."""
        self.store_edits(list(self._wholes.stale))
        self._release(list(self._wholes.stale))
        for index in [] if activation.is_enabled("grads") else list(self._wholes.stale):
            self.put_whole(index, self._gradient(index).read())

    @torch.no_grad()
    def put_whole(self, index: int, values: Tensor) -> None:
        """Make a plain tensor of these values, which are the shards', the parameter's `.grad`."""
        earlier = self._wholes.stale.get(index, self._wholes.tensors.get(index))
        self._wholes.add(index, values.clone() if earlier is None else earlier.copy_(values))
