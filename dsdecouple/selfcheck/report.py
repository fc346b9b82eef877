"""What the command prints."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal

from dsdecouple.activation import Status


class RankError(Exception):
    """The ranks cannot be joined, or only some have failed. Each rank reports its own error."""


@dataclass(frozen=True)
class Outcome:
    """How one run of a scenario compares with plain PyTorch."""

    result: Literal["matches", "differs", "refuses", "fails", "not run"]
    error: float | None = None
    """The weights' distance from PyTorch's, relative to how far PyTorch's have moved. None if not finite."""
    message: str | None = None


@dataclass(frozen=True)
class Row:
    """One scenario's outcomes, in stock DeepSpeed and with the layer."""

    name: str
    stock: Outcome
    layer: Outcome


@dataclass(frozen=True)
class Setup:
    """The ZeRO stage, precision, offload and parallelism, as an engine has understood the config."""

    stage: int
    precision: str
    offload: list[str]
    """What is offloaded: the optimizer, the parameters, both or neither."""
    parallel: dict[str, int]
    """The size of the groups, for each kind of parallelism besides that of the data."""

    def __str__(self) -> str:
        offload = f"offload of the {' and the '.join(self.offload)}" if self.offload else "no offload"
        kinds = "".join(f", {kind} parallelism over {size} ranks" for kind, size in self.parallel.items())
        return f"ZeRO stage {self.stage}, {self.precision}, {offload}{kinds}"


@dataclass(frozen=True)
class Result:
    """The full report of `dsdecouple check`."""

    passed: bool
    device: str
    device_name: str | None
    """The model of rank 0's GPU."""
    backend: str
    ranks: int
    checked: Setup | None
    """The setup that was checked, or None if the config is refused without making an engine."""
    tolerance: float
    versions: dict[str, str | None]
    notes: list[str]
    scenarios: list[Row]


def as_json(result: Result) -> str:
    return json.dumps(dataclasses.asdict(result), indent=2)


def as_text(result: Result) -> str:
    table = [("Against plain PyTorch", "stock", "layer")]
    table += [(row.name, _cell(row.stock), _cell(row.layer)) for row in result.scenarios]
    widths = [max(len(line[column]) for line in table) for column in range(3)]
    messages = dict.fromkeys(row.layer.message for row in result.scenarios if row.layer.message)
    versions = ", ".join(f"{name} {result.versions[name]}" for name in ("dsdecouple", "deepspeed", "torch"))
    device = f"{result.device} ({result.device_name})" if result.device_name else result.device
    return "\n".join(
        [
            f"{versions}; {result.ranks} rank{'s' * (result.ranks > 1)} on {device} over {result.backend}",
            f"Checked: {result.checked or 'nothing'}.",
            *result.notes,
            "",
            *("   ".join(map(str.ljust, line, widths)).rstrip() for line in table),
            "",
            *messages,
            f"The layer matches PyTorch to within {result.tolerance:g} in every scenario."
            if result.passed
            else "The layer does not give PyTorch's result under this config. Do not use the phases with it.",
        ]
    )


def status_text(status: Status) -> str:
    width = max(map(len, status.versions))
    return "\n".join(
        [
            *(f"{name:{width}}  {version or 'not installed'}" for name, version in status.versions.items()),
            "",
            f"Layer: {'on' if status.enabled else 'off'}",
            f"Opt-ins: {', '.join(status.opt_ins) or 'none'}",
            f"Patches: {len(status.patches) or 'none'}",
            *(f"  {name}" for name in status.patches),
        ]
    )


def one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _cell(outcome: Outcome) -> str:
    if outcome.result == "fails":
        return f"fails ({str(outcome.message).partition(':')[0]})"
    if outcome.result in ("matches", "differs"):
        return f"{outcome.result} ({'not finite' if outcome.error is None else f'{outcome.error:.0e}'})"
    return outcome.result
