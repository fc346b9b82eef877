"""The `dsdecouple` command."""

import argparse
import dataclasses
import importlib
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import dsdecouple
from dsdecouple.activation.targets import TARGETS
from dsdecouple.selfcheck import launchers, report
from dsdecouple.selfcheck.config_file import DEFAULT_CONFIG, ConfigError, read_config
from dsdecouple.selfcheck.keys import check_keys

DIFFERS, CANNOT_RUN = 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    as_json = getattr(args, "json", False)
    speaks = launchers.is_first_on_node()  # Before the check changes LOCAL_RANK.
    try:
        if args.command == "check":
            return _check(args.config, as_json=as_json)
        _print_status(as_json=as_json)
    except report.RankError as error:
        print(" ".join(f"dsdecouple: {error}".split()), file=sys.stderr, flush=True)
        os._exit(CANNOT_RUN)  # An orderly exit would wait for the others, and the launcher waits for this.
    except (ConfigError, dsdecouple.DecoupleError) as error:
        source = f"{args.config or 'the default config'}: " if isinstance(error, ConfigError) else ""
        if speaks:
            print(" ".join(f"dsdecouple: {source}{error}".split()), file=sys.stderr)
        return CANNOT_RUN
    return 0


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    shared.add_argument("--json", action="store_true", help="print JSON")
    shared.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # Launchers add it.
    parser = argparse.ArgumentParser(
        prog="dsdecouple", description="Print versions, opt-ins and active patches.", parents=[shared]
    )
    check = parser.add_subparsers(dest="command").add_parser(
        "check",
        parents=[shared],
        help="compare DeepSpeed with plain PyTorch under your config",
        description="Train a tiny model under a DeepSpeed config, with and without the layer, and compare it "
        "with plain PyTorch. Exits with 1 where the layer differs or refuses, and 2 if it cannot run.",
    )
    check.add_argument("config", nargs="?", type=Path, help="a DeepSpeed config file (default: ZeRO-2)")
    return parser


def _print_status(*, as_json: bool) -> None:
    # A patch is active only once its library is imported.
    with _quietly():
        for target in TARGETS:
            wanted = target is TARGETS[0] or target.name in dsdecouple.status().opt_ins
            if wanted and importlib.util.find_spec(target.library.partition(".")[0]):
                importlib.import_module(target.library)
    status = dsdecouple.status()
    print(json.dumps(dataclasses.asdict(status), indent=2) if as_json else report.status_text(status))


def _check(path: Path | None, *, as_json: bool) -> int:
    config = DEFAULT_CONFIG if path is None else read_config(path)
    check_keys(config)
    with _quietly():
        launchers.export_job()
        from dsdecouple.selfcheck.run import run_check  # Takes seconds, so a bad file is reported first.

        result = run_check(config)
    if os.environ["RANK"] == "0":
        # A launcher may kill this rank as soon as another exits with 1.
        print(report.as_json(result) if as_json else report.as_text(result), flush=True)
    return 0 if result.passed else DIFFERS


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence standard output and most warnings. DeepSpeed logs there, and it is for the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    with Path(os.devnull).open("w") as sink, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", "dsdecouple supports")
        os.dup2(sink.fileno(), 1)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(saved, 1)
            os.close(saved)
