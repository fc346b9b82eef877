"""Casts the parameters of a new engine. For a framework's, that is only those that its optimizer trains."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsdecouple.backend import partitions
from dsdecouple.backend.parallelism import replicas_of
from dsdecouple.backend.params import follow_dtypes, has_partition, native_grads
from dsdecouple.backend.precision import weights_dtype, without_cast
from dsdecouple.engine.precision import is_as_on_ddp, take_request, uncast
from dsdecouple.overrides import Stock
from dsdecouple.state import registry
from dsdecouple.state.controller import Controller
from dsdecouple.weights import given_dtypes
from dsdecouple.weights.partitioned import Weight

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ORIGINALS = "_dsdecouple_originals"


class _Original(NamedTuple):
    values: Tensor
    is_partition: bool
    given: torch.dtype


def configure_model(stock: Stock, engine: Any, module: nn.Module) -> None:
    """Cast the parameters at the point where DeepSpeed's set-up would."""
    trained, dtype = take_request(engine, module), weights_dtype(engine)
    params = [
        each for each in module.parameters() if each.dtype in _FLOATS and not registry.trainers_of(each)
    ]
    givens = {param: given_dtypes.forget(param) for param in params}
    if trained is None:
        for param in params:
            if uncast.pop(param, None) is not None and has_partition(param):  # Stock leaves it to zero.Init.
                _cast(param, dtype)
            elif dtype.itemsize > 2:
                _cast(param, givens[param])
        stock(module)
        return

    vars(engine)[_ORIGINALS] = {}
    for param, given in givens.items():
        if param not in trained:
            uncast.setdefault(param, dtype.itemsize == 2)
            _cast(param, given)
            continue
        _cast_trained(engine, param, given)
    with without_cast(engine):
        stock(module)


def note_added(param: Tensor) -> None:
    """Note a parameter that the module has got since its set-up."""
    uncast.setdefault(param, False)


def recast(engine: Any, trained: Iterable[Tensor], untrained: Iterable[Tensor]) -> None:
    """Cast what an engine begins and ceases to train, ahead of a new layout."""
    if is_as_on_ddp(engine):
        vars(engine)[_ORIGINALS] = {}
    for param in trained:
        if is_as_on_ddp(engine):
            _cast_trained(engine, param, given_dtypes.forget(param))
        elif uncast.pop(param, None) is not None or not has_partition(param):
            _cast(param, weights_dtype(engine))
    for param in untrained:
        note_added(param)
        _cast(param, given_dtypes.forget(param))
        if has_partition(param):  # Or it would keep all of the last layout alive.
            Weight.of(param).leave_buffer()
        else:
            param.data = param.data.clone()


def _cast_trained(engine: Any, param: Tensor, given: torch.dtype) -> None:
    dtype = weights_dtype(engine)
    uncast.pop(param, None)
    if dtype.itemsize == 2 and given != dtype:
        values = Weight.of(param).padded() if has_partition(param) else param.data.cpu()
        vars(engine)[_ORIGINALS][param] = _Original(values, has_partition(param), given)
    _cast(param, dtype)


def _cast(param: Tensor, dtype: torch.dtype) -> None:
    if has_partition(param):
        Weight.of(param).convert(dtype, param.device)
    elif param.dtype != dtype:
        param.data = param.data.to(dtype)
    follow_dtypes([param])


@native_grads
def finish(controller: Controller) -> None:
    """Give new masters the bits that the cast has cut off, and their weights their class."""
    originals = vars(controller.engine).pop(_ORIGINALS, None)
    if originals is None or not controller.backend.has_store:
        return
    engine, params, masters = controller.engine, controller.store.params, controller.store.masters
    masters.undo_dummy_step()
    givens: dict[int, torch.dtype] = {}
    parts = {slot.index: (slot, part) for slot, part in masters.parts_of(range(len(params)))}
    for index, param in enumerate(params):
        if param not in originals:
            continue
        values, is_partition, givens[index] = originals.pop(param)
        if not is_partition:  # Rank 0's count, as for the weights.
            values = values.to(engine.device).contiguous()
            partitions.broadcast(values, replicas_of(engine, param), 0)
        if index in parts:
            slot, part = parts[index]
            part.copy_(
                values.view(-1).narrow(0, 0 if is_partition else slot.start, slot.numel).view(part.shape)
            )
    # On ZeRO-3, DeepSpeed has upcast those again that the model lists for fp32.
    if any(params[index].itemsize > 2 for index in givens):
        masters.write_weights()
        controller.weight_edits.after_update()
    downcast = {index: given for index, given in givens.items() if params[index].itemsize < given.itemsize}
    for index, given in downcast.items():
        given_dtypes.remember(params[index], given)
    controller.weight_edits.keep_remainders(
        at for at, each in enumerate(params) if given_dtypes.is_known(each)
    )
