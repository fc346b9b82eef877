"""`Alias`: what `.data`, `.detach()`, `state_dict()` and views give for a partitioned weight, and `.grad`."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dsdecouple.backend.compiler import eager
from dsdecouple.backend.params import native_data
from dsdecouple.requirements import uses
from dsdecouple.weights.digests import as_numbers, digest
from dsdecouple.weights.sharded import Sharded
from dsdecouple.weights.stamps import Fact

uses(
    "torch",
    """
    _C._disabled_torch_function_impl _has_compatible_shallow_copy_type Tensor._make_subclass
    Tensor._make_wrapper_subclass
    """,
)

_Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_OVERWRITES = {"copy_", "fill_", "zero_"}
_RANDOM = {
    "bernoulli_",
    "cauchy_",
    "exponential_",
    "geometric_",
    "log_normal_",
    "normal_",
    "random_",
    "uniform_",
}
_UNTAGGED_ELEMENTWISE = {*_OVERWRITES, "abs_", "masked_fill_"}
_TOTALS = {"_foreach_norm", "linalg_vector_norm", "mean", "norm", "sum"}
_OF_LAYOUT = {"is_same_size", "is_pinned", "_has_compatible_shallow_copy_type"}
_NO_ADDRESS = 1 << 62  # No machine maps memory from here on.


class Alias(Tensor):
    """A view of a `Sharded` tensor. It has the true shape, and gets at the values when an operation runs.

    Autograd saves the alias and not the values, so a backward gathers them again.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    source: Sharded
    backing: Tensor
    """The same view of what was gathered when this was made, for compiled kernels, or else a meta tensor."""
    base_offset: int
    """The byte in that storage at which the whole tensor starts."""
    gathered_at: object
    """The `revision` of the values that `backing` has, if it has any."""

    @staticmethod
    def of(source: Sharded, counter: Tensor | None = None) -> "Alias":
        """An alias of all of `source`. It takes over the version counter of a `counter`."""
        whole = source.whole()
        backing = meta_tensor(source.shape, source.dtype) if whole is None else whole
        alias = _backed_by(backing, source.device, counter)
        alias.source, alias.base_offset = source, int(backing.storage_offset()) * backing.itemsize
        alias.gathered_at = None if whole is None else source.revision
        source.aliases[id(alias)] = alias
        return alias

    def viewed_as(self, backing: Tensor) -> "Alias":
        alias = _backed_by(backing, self.device)
        alias.source, alias.base_offset, alias.gathered_at = self.source, self.base_offset, self.gathered_at
        self.source.aliases[id(alias)] = alias
        return alias

    @property
    def start(self) -> int:
        """Its first element's place in the whole tensor."""
        return int(self.storage_offset()) - self.base_offset // self.itemsize

    @property
    def is_run(self) -> bool:
        """Whether it is a run of consecutive elements of the source, as they are stored."""
        return self.is_contiguous() and self.dtype == self.source.dtype == self.source.stored_dtype

    @property
    def is_all(self) -> bool:
        return self.is_run and self.numel() == self.source.shape.numel()

    def within(self, whole: Tensor) -> Tensor:
        """The same view of a copy of the source."""
        flat = whole.view(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.start)

    def read(self) -> Tensor:
        """Its values, as a plain tensor that may share memory with the gathered weight."""
        if self.source.whole() is None and self.gathered_at == self.source.revision:
            return self.backing
        return self.within(self.source.read())

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run(op, args, kwargs or {})

    # The ways out of a tensor that pass no operator.

    @property
    def data(self) -> Tensor:
        alias = self.viewed_as(native_data.__get__(self.backing))
        alias.__class__, alias.__dict__ = type(self), vars(self) | vars(alias)  # It may be `Downcast`.
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, Alias) and value.is_same_as(self)):
            self.source.set_data_of(self, value)

    def is_same_as(self, other: "Alias") -> bool:
        layouts = [(each.shape, each.stride(), each.start, each.dtype) for each in (self, other)]
        return self.source is other.source and layouts[0] == layouts[1]

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().clone().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # A write would not reach the weight.
        return array

    def data_ptr(self) -> int:
        """An address that tells weights apart. On a CPU, where safetensors reads it, it has the values."""
        storage = self.untyped_storage()
        if self.is_cpu and self.source.whole() is None:
            self.source.on_host()
        return int(storage.data_ptr()) + self.start * self.itemsize

    def untyped_storage(self) -> Any:
        storage = _Storage(self.source)
        vars(self)["storage_in_use"] = storage = _storages.setdefault(storage.data_ptr(), storage)
        return storage

    def storage(self) -> Any:
        return self.source.on_host().storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.read().clone().__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.within(self.source.on_host()).requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def as_subclass(self, cls: Any) -> Any:
        return self.clone().as_subclass(cls)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if id(self.source) not in memo:  # Tied weights stay tied.
            memo[id(self.source)] = copy.deepcopy(self.source.read())
        return self.within(memo[id(self.source)]).detach().requires_grad_(self.requires_grad)

    def __format__(self, spec: str) -> str:
        return format(self.read(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __repr__(self, **_options: Any) -> str:  # type: ignore[override]
        if self.source.whole() is not None:
            return repr(self.read())
        # A debugger or a traceback asks on one rank, and must not wait for the others.
        return f"tensor(<partitioned; .clone() gathers it>, size={tuple(self.shape)}, dtype={self.dtype})"


class _Storage:
    """Stands for the storage of a whole tensor, for libraries that find tied weights by its address."""

    def __init__(self, source: Sharded) -> None:
        self._source, self.device = source, source.device
        whole = source.whole()
        self._memory = source.host_memory() if whole is None and self.device.type == "cpu" else whole

    def data_ptr(self) -> int:
        return _NO_ADDRESS + id(self._source) if self._memory is None else self._memory.data_ptr()

    def nbytes(self) -> int:
        return self._source.shape.numel() * self._source.dtype.itemsize

    size = nbytes

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.UntypedStorage, name):
            raise AttributeError(name)
        self._source.refuse(f"untyped_storage().{name}")


_storages: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=1024)
def meta_tensor(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device="meta")


def _backed_by(backing: Tensor, device: torch.device, counter: Tensor | None = None) -> Alias:
    with torch.inference_mode(False):  # Or it could not be a view of a tensor from outside.
        made: Any = backing
        if backing.is_meta:
            layout = backing.shape, backing.stride(), backing.storage_offset()
            size = backing.untyped_storage().nbytes()
            made = Tensor._make_wrapper_subclass(
                Alias, *layout, dtype=backing.dtype, device=device, storage_size=size
            )
        if counter is not None:
            with torch._C.DisableTorchFunction():  # A mode would take this for the program's assignment.
                native_data.__set__(counter, made)
            made = counter
        alias: Alias = made if type(made) is Alias else Tensor._make_subclass(Alias, made)
    alias.backing = backing
    return alias


# The operators.


@eager
def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _handler_of(op)(op, args, kwargs)


@functools.cache
def _handler_of(op: Any) -> _Handler:
    name = op.overloadpacket.__name__
    if name.startswith("new_") or name.rpartition("_")[2] == "like" or name in _OF_LAYOUT:
        return _on_layouts
    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):  # In inference mode.
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if name == "record_stream":
        return lambda *_: None
    if torch.Tag.inplace_view in op.tags:
        return lambda _op, args, _kwargs: args[0].source.refuse(f"{name}()")
    if op.is_view:
        return _view
    if op.namespace == "c10d":
        return _collective
    if name.startswith("_foreach_"):
        return _one_by_one
    if name in _TOTALS and not op._schema.is_mutable:
        return _total
    is_elementwise = torch.Tag.pointwise in op.tags or name in _UNTAGGED_ELEMENTWISE
    return _on_shards if is_elementwise and name.endswith("_") else _on_wholes


def _on_layouts(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def without_values(alias: Alias) -> Tensor:
        return torch.empty((), dtype=alias.dtype, device=alias.device).expand(alias.shape)

    return op(*tree_map_only(Alias, without_values, args), **kwargs)


def _view(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tree_map_only(Tensor, args[0].viewed_as, op(args[0].backing, *args[1:], **kwargs))


def _one_by_one(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a foreach operation for one tensor at a time, so that no more than that is gathered."""
    name = op.overloadpacket.__name__
    handler = _on_shards if name.endswith("_") else _total if name in _TOTALS else _on_wholes
    results = [handler(op, *each) for each in arguments_of_each(args, kwargs)]
    return None if results[0] is None else [tensor for own in results for tensor in own]


def arguments_of_each(args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Split a foreach operation's arguments into those for each of its tensors."""
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))

    def part(value: Any, at: int) -> Any:
        has_one_for_each = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.dim() == 1)
        return value[at : at + 1] if has_one_for_each and len(value) == count else value

    for at in range(count):
        yield tuple(part(arg, at) for arg in args), {key: part(kwargs[key], at) for key in kwargs}


def _total(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Take a norm, a sum or a mean of all elements from the shards, where the source can."""
    name = op.overloadpacket.__name__
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    [alias], dims = tree_leaves(args[0]), given.get("dim")
    order = given.get("ord", given.get("p"))
    order = None if name in ("mean", "sum") else 2.0 if order is None else float(order)
    is_of_all = isinstance(alias, Alias) and alias.is_all and (not dims or len(dims) == alias.dim())
    fits = is_of_all and given.get("dtype") in (None, alias.dtype) and (order is None or order > 0)
    if not fits or (total := alias.source.total(order)) is None:
        return _on_wholes(op, args, kwargs)
    total = total / alias.numel() if name == "mean" else total
    total = total.view([1] * alias.dim()) if given.get("keepdim") else total
    return [total] if name.startswith("_foreach_") else total


def _on_shards(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an elementwise edit on this rank's shard, if it is of a run of a sharded tensor."""
    target, *others = tree_leaves((args, kwargs))
    if not isinstance(target, Alias):
        return _on_wholes(op, args, kwargs)
    source = target.source
    source.before_write()
    has_partner = any(_is_alike(other, target) for other in others)
    if not target.is_run or source.whole() is not None or (source.is_in_setup and not has_partner):
        return _on_wholes(op, args, kwargs)

    span, padded = source.span, source.padded()
    device = padded.device
    first = min(max(span.start, target.start), span.stop)
    last = max(min(span.stop, target.start + target.numel()), first)
    facts: list[Fact] = [
        repr((str(op), target.start, [each for each in others if not torch.is_tensor(each)]))
    ]
    overwrites = target.is_all and op.overloadpacket.__name__.removeprefix("_foreach_") in _OVERWRITES

    def own_part(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Alias) and (tensor is target or _is_alike(tensor, target)):
            if tensor is not target or not overwrites:
                tensor.source.require_current()
            if tensor is not target:
                facts.extend(tensor.source.facts())
            own = padded if tensor.source is source else tensor.source.padded()
            return own[first - span.start : last - span.start].to(device)
        whole = tensor.read() if isinstance(tensor, Alias) else tensor
        facts.append(digest(whole))
        if whole.dim():
            whole = whole.expand(target.shape).reshape(-1).narrow(0, *_run_within(target, first, last))
        return whole.to(device)

    own_args, own_kwargs = tree_map_only(Tensor, own_part, (args, kwargs))
    op(*own_args, **own_kwargs)
    source.keep(padded)
    source.repeat_on_copy(functools.partial(_on_copy, source, op, (args, kwargs)))
    source.note_written(facts, overwrites=overwrites)
    return target if op._schema.returns else None


def _on_copy(source: Sharded, op: Any, arguments: Any, copy: Tensor) -> None:
    args, kwargs = tree_map_only(
        Alias, lambda alias: alias.within(copy) if alias.source is source else alias.read(), arguments
    )
    op(*args, **kwargs)


def _run_within(target: Alias, first: int, last: int) -> tuple[int, int]:
    return (first - target.start, last - first) if first < last else (0, 0)


def _is_alike(other: object, target: Alias) -> bool:
    """Whether this rank holds the same elements of both."""
    if not isinstance(other, Alias) or not other.is_run or other.source.is_torn:
        return False
    theirs, ours = other.source, target.source
    is_split_alike = theirs.split == ours.split
    return is_split_alike and (other.shape, other.start) == (target.shape, target.start) and theirs.is_stored


def _on_wholes(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation on gathered tensors, and write back those that it changes."""
    written = [each for each in _written_by(op, args, kwargs) if isinstance(each, Alias)]
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    aliases = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Alias)]
    wholes = {}
    for source in (alias.source for alias in written):
        source.before_write()
        sole, *more = (alias for alias in aliases if alias.source is source)
        if sole.is_all and not more and name in _OVERWRITES | _RANDOM:
            wholes[source] = torch.empty(source.shape, dtype=source.dtype, device=source.device)
        elif source not in wholes:
            wholes[source] = source.read()
    values = {
        id(alias): alias.within(wholes[alias.source]) if alias.source in wholes else alias.read()
        for alias in {id(alias): alias for alias in aliases}.values()
    }
    plain_args, plain_kwargs = tree_map_only(Alias, lambda alias: values[id(alias)], (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for alias in written:
        if values[id(alias)].shape != alias.shape:
            alias.source.refuse(f"{name}() with an out= of another shape")
    for source, whole in wholes.items():
        source.write(whole)
    given = {id(values[id(alias)]): alias for alias in written}
    return tree_map_only(Tensor, lambda tensor: given.get(id(tensor), tensor), result) if given else result


def _written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    for at, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tree_leaves(args[at] if at < len(args) else kwargs.get(argument.name))


def _collective(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a collective on gathered tensors. Its schema does not say which it writes, so they are compared."""
    outputs = [each.source for each in tree_leaves(args[0]) if isinstance(each, Alias)]
    for source in outputs:
        source.before_write()
    wholes = {source: source.read() for source in outputs}
    before = [digest(whole) for whole in wholes.values()]

    def plain(alias: Alias) -> Tensor:
        return alias.within(wholes[alias.source]) if alias.source in wholes else alias.read()

    result = op(*tree_map_only(Alias, plain, args), **kwargs)
    if wholes:
        if (work := result[-1] if isinstance(result, tuple) else result) is not None:
            dist.Work.unbox(work).wait()
        changes = as_numbers(
            [digest(whole) - was for whole, was in zip(wholes.values(), before, strict=True)]
        )
        for (source, whole), change in zip(wholes.items(), changes, strict=True):
            if change:
                source.write(whole)
    return result
