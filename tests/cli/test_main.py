"""Tests of subcommand dispatch and argument parsing."""

import subprocess
import sys

import pytest

from dragoman.cli.main import main


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["translate", "--beam-size=x"], "--beam-size: must be an integer, not 'x'"),
        (["translate", "--beam-size=9999999999"], "--beam-size: 9999999999 is out of range"),
        (["translate", "--seed=-1"], "--seed: must be from 0 to 2^64 - 1, not -1"),
        (["translate", "--fail-on=x"], "--fail-on: 'x' is not one of: any, "),
        (["translate", "\udcff"], "TEXT: must be valid UTF-8 text"),
        (["compare", "--system=\udcff"], "--system: must be valid UTF-8 text"),
        (["compare", "--beam-sizes=1,x"], "--beam-sizes: must be an integer, not 'x'"),
        (["compare", "--min-bleu=x"], "--min-bleu: must be a finite number, not 'x'"),
        (["compare", "--max-drop=nan"], "--max-drop: must be a finite number, not 'nan'"),
        (["diagnose", "--line=0"], "--line: must be 1 or more, not 0"),
        (["experiment", "--level=x"], "--level: must be a finite number, not 'x'"),
        (["experiment", "--level=0.9"], "--level: must be from 0.000001 to 0.5, not 0.9"),
    ],
)
def test_parser_describes_invalid_flag_value(arguments, expected_message, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(arguments)
    assert expected_message in capsys.readouterr().err


def test_main_imports_only_the_invoked_subcommand():
    script = """
import contextlib, sys
from dragoman.cli.main import main
with contextlib.suppress(SystemExit):
    main(["train", "--help"])
print(*sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    actual = [name for name in output.split() if name.startswith("dragoman.cli.commands.")]
    assert actual == ["dragoman.cli.commands.train"]
