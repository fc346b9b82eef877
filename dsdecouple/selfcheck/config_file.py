"""Reads a DeepSpeed config file, in any UTF encoding and with comments allowed."""

import json
import stat
import sys
from pathlib import Path
from typing import Any

import hjson  # DeepSpeed's own reader, which takes comments and trailing commas.

Config = dict[str, Any]

DEFAULT_CONFIG: Config = {"zero_optimization": {"stage": 2}}
MAX_BYTES = 1_000_000


class ConfigError(Exception):
    """Why a config cannot be used. Whoever reports it adds the file's name."""


def read_config(path: Path) -> Config:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for a writer.
            raise ConfigError("is not a regular file. Save the config to one, which every rank can read.")
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise ConfigError("is larger than 1 MB, which no DeepSpeed config is. Check the path.")
    text = content.decode(json.detect_encoding(content), errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise ConfigError("is not text. Save it as UTF-8.")
    # Without this, the reader takes almost any text, YAML too, for an object with the braces left out.
    if not _without_leading_comments(text).startswith("{"):
        raise ConfigError("is empty." if not text.strip() else "is not a JSON object: it must start with {.")
    try:
        config: Config = hjson.loads(text, object_pairs_hook=_as_object)
    except hjson.HjsonDecodeError as error:
        cause = error.msg.splitlines()[0].removesuffix(" starting at").removesuffix(".")
        raise ConfigError(f"is not valid JSON: line {error.lineno}: {cause}.") from error
    except IndexError as error:
        raise ConfigError("is not valid JSON: it ends too early, perhaps inside a comment.") from error
    except (RecursionError, OverflowError, ValueError) as error:
        raise ConfigError(f"is not valid JSON: {error}.") from error
    return config


def _without_leading_comments(text: str) -> str:
    while (text := text.lstrip()).startswith(("#", "//", "/*")):
        text = text.partition("*/" if text.startswith("/*") else "\n")[2]
    return text


def _as_object(pairs: list[tuple[str, Any]]) -> Config:
    config: Config = {}
    for key, value in pairs:
        if key in config:
            raise ConfigError(f'has the key "{key}" twice, which DeepSpeed refuses. Remove one.')
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ConfigError(f'has a number for "{key}" that is too large for any setting. Correct it.')
        config[key] = value
    return config
