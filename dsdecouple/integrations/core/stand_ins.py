"""An optimizer's groups and state as the program has made them, where DeepSpeed has changed the real ones."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from dsdecouple.optimizers.outside import OutsideTensors


class Group(MutableMapping[str, Any]):
    """A parameter group with the live settings of `optimizer`'s, and the parameters `original` has now."""

    def __init__(self, optimizer: Any, position: int, original: Mapping[str, Any]) -> None:
        self._optimizer = optimizer
        self._position = position
        self._lists = {key: tuple(original[key]) for key in ("params", "param_names") if key in original}

    @property
    def _options(self) -> dict[str, Any]:
        # Looked up each time, since loading a checkpoint replaces the groups.
        options: dict[str, Any] = self._optimizer.param_groups[self._position]
        return options

    def __getitem__(self, key: str) -> Any:
        return self._lists[key] if key in self._lists else self._options[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise TypeError("DeepSpeed cannot change an optimizer's parameters. Set up a new optimizer.")
        self._options[key] = value

    def __delitem__(self, key: str) -> None:
        del self._options[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)


class JointState(MutableMapping[Any, Any]):
    """One `optimizer.state` over an engine's optimizer and that of the tensors outside its model."""

    def __init__(self, inside: Any, outside: OutsideTensors) -> None:
        self._inside, self._outside = inside, outside

    def _of(self, key: Any) -> Any:
        is_outside = any(key is param for param in self._outside.params)
        return (self._outside.optimizer if is_outside else self._inside).state

    def __getitem__(self, key: Any) -> Any:
        return self._of(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._of(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._of(key)[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._of(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(ChainMap(self._inside.state, self._outside.optimizer.state))

    def __len__(self) -> int:
        return len(self._inside.state) + len(self._outside.optimizer.state)

    def clear(self) -> None:
        self._inside.state.clear()
        self._outside.optimizer.state.clear()
