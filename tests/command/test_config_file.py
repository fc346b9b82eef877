"""Configs as people save them, and files that are none."""

import codecs
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dsdecouple.backend.releases import CONFIG_KEYS as KNOWN
from dsdecouple.command import main
from dsdecouple.selfcheck.config_file import ConfigError, read_config
from dsdecouple.selfcheck.fitting import fit

SAMPLE = Path(__file__).parent / "configs" / "trainer_zero3.json"
TEXT = SAMPLE.read_text()
COMMENTED = "// mine\n/* two\nlines */ " + TEXT.replace('"stage": 3,', '"stage": 3, # größer').replace(
    "4\n}", "4,\n}"
)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        COMMENTED.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        COMMENTED.encode(),
        COMMENTED.encode("cp1252"),
    ],
    ids=["mark", "crlf", "cr", "utf-16", "utf-16 without a mark", "comments", "cp1252"],
)
def test_ways_to_save_a_config(content, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    assert read_config(tmp_path / "config.json") == json.loads(TEXT)


BAD_FILES = {
    "No such file": None,
    "is empty": " \n",
    "line 8": TEXT.replace('"offload_optimizer":', '"offload_optimizer"'),
    "not valid JSON": TEXT[:200],
    "ends too early": '{"a": 1 /* x',
    "Unterminated string.": '{"a": "x',
    "not a JSON object": "zero_stage: 2\n",
    "twice": '{"steps_per_print": 1, "steps_per_print": 2}',
    "larger than 1 MB": "{" + " " * 1_000_000 + "}",
    "not text": "{\1\0}",
    "recursion": '{"a": ' + "[" * 100_000,
    "describes a model": '{"architectures": ["QWenLMHeadModel"], "bf16": false, "hidden_size": 8}',
    "none of DeepSpeed's keys": '{"hidden_size": 8}',
    'Did you mean "zero_optimization"': TEXT.replace("zero_optimization", "zero_optimisation"),
    '"zero" at its top level': TEXT.replace("zero_optimization", "zero"),
    'Did you mean "bf16"': TEXT.replace('"bf16"', '"BF16"'),
    "Move it into": '{"train_batch_size": 8, "stage": 3}',
    '"gradient_accumulation_steps" that is too large': TEXT.replace(": 16,", f": {10**400},"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line(cause, tmp_path, capsys):
    path = tmp_path / "config.json"
    if BAD_FILES[cause] is not None:
        path.write_text(BAD_FILES[cause])
    assert main(["check", str(path)]) == 2
    output = capsys.readouterr()
    [line] = output.err.splitlines()
    assert (str(path) in line, cause in line, output.out) == (True, True, "")


@pytest.mark.parametrize(
    "key", ["zero_optimization", "fp16", "gradient_clipping", "gradient_accumulation_steps"]
)
def test_a_value_of_the_wrong_kind_is_named(key):
    with pytest.raises(ConfigError, match=key):
        fit({key: "two"}, ranks=1, on_cpu=True)


def test_a_named_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "config.json")
    command = [sys.executable, "-m", "dsdecouple", "check", str(tmp_path / "config.json")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert (result.returncode, "not a regular file" in result.stderr) == (2, True)


def test_keys_that_do_no_harm_are_noted():
    notes = fit({"_comment": "mine", "author": "me", "bf16": {}}, ranks=1, on_cpu=True).notes
    assert "DeepSpeed ignores: _comment, author." in notes


@pytest.mark.parametrize(("kind", "compiles"), [("AdamW", True), ("Muon", False)])
def test_a_gpu_compiles_only_an_optimizer_that_the_layer_drives(kind, compiles):
    fitted = fit({"optimizer": {"type": kind}, "zero_optimization": {"stage": 2}}, ranks=1, on_cpu=False)
    assert fitted.config["optimizer"]["params"]["torch_adam"] is not compiles


@pytest.mark.ranks(1)
def test_every_key_that_deepspeed_reads_is_known():
    from deepspeed.runtime.config import DeepSpeedConfig

    read = set()

    class Watched(dict):
        def get(self, key, default=None):
            read.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            read.add(key)
            return super().__contains__(key)

    DeepSpeedConfig(Watched(train_batch_size=1))
    assert len(read) > 40
    assert read <= KNOWN
