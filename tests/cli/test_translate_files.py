"""Tests of the input, glossary and output files of `dragoman translate`."""

import json
import stat
import subprocess
import sys
from subprocess import PIPE

import pytest

from dragoman.cli.inputs.glossary import read_glossary
from dragoman.errors import InvalidArgument

EXPECTED_GLOSSARY = {"dog": "Köter", "Acme, Inc.": "", "red wine": "Rotwein"}


@pytest.fixture
def translate_file(run_cli, server, tmp_path):
    """Write `content`, which is text or bytes, to a file, and run `dragoman translate` on it."""

    def write_and_translate(content, *flags, filename="input.txt", status=0):
        path = tmp_path / filename
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return run_cli("translate", "--server", server.address, "-i", path, *flags, status=status)

    return write_and_translate


@pytest.mark.parametrize(
    "content",
    [
        'dog,Köter\n"Acme, Inc."\nred wine,Rotwein',
        'dog, Köter\n"Acme, Inc.",\n\n,\nred  wine, Rotwein \n',
        "dog\tKöter\t\r\nAcme, Inc.\t\t\r\nred wine\tRotwein\t\r\n",
        "sep=;\nSOURCE;TARGET\ndog;Köter\nAcme, Inc.;\nred wine;Rotwein",
        "Our terms;;\n;;\nNote;German;English\npet;Köter;dog\n;;Acme, Inc.\n;Rotwein;red wine",
        'Term ID,English,German\n1,dog,Köter\n2,"Acme, Inc."\n3,red wine,Rotwein',
        "```csv\ndog;Köter\nAcme, Inc.;\nred wine;Rotwein\n```\n",
        ',en-US,de-DE\n,dog,Köter\n,"Acme, Inc.",\n,"red\nwine",Rotwein\n,dog,Köter',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_glossary_accepts_spreadsheet_dialects(content, encoding, tmp_path):
    path = tmp_path / "terms.csv"
    path.write_bytes(content.encode(encoding))
    assert read_glossary(path, "utf-8", ("en", "de")) == EXPECTED_GLOSSARY


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"dog,Hund\nAcme, Inc.,Acme", "line 2 has more than two columns"),
        (b"dog,Hund\ndog,Tier", "line 2 repeats the term 'dog' with a different target"),
        (b"dog,Hund\n,Katze", "line 2 has a target but no term"),
        (b'dog,"Hund\ncat,Katze', "check for an unclosed quote"),
        (b"en,fr\ndog,chien", "line 1: the header lacks en or de"),
        (b"dog,K\xf6ter", "line 1 is not valid utf-8"),
        (b"\n", "0 terms"),
        (b'sep="\ndog,"Hund', "check for an unclosed quote"),
    ],
)
def test_read_glossary_rejects_invalid_file(content, message, tmp_path):
    path = tmp_path / "terms.csv"
    path.write_bytes(content)
    with pytest.raises(InvalidArgument, match=message):
        read_glossary(path, "utf-8", ("en", "de"))


def test_translate_applies_glossary(translate_file, tmp_path):
    glossary_path = tmp_path / "terms.tsv"
    glossary_path.write_text("dog\tKöter\n", encoding="utf-8")
    assert "Köter" in translate_file("The dog runs.", "--glossary", glossary_path).out


@pytest.mark.parametrize("filename", ["a.po", "a.XLF", "a.json", "a.pdf", "a.docx"])
def test_translate_rejects_unsupported_extension(translate_file, filename):
    assert "only plain text and HTML" in translate_file("A dog.", filename=filename, status=1).err


def test_translate_reads_html_as_one_text_and_declares_utf8(translate_file):
    html = '<meta charset="windows-1252">\r\n<p>A dog\r\nruns.</p>\r\n<p>Tschüss café</p>'

    output, _ = translate_file(html.encode("cp1252"), "--encoding=windows-1252", filename="a.HTML")

    assert output.startswith('<meta charset="utf-8">\n<p>Ein Hund')
    assert output.count("\n") == 4


def test_translate_wrapped_keeps_line_count_and_flag_line_numbers(translate_file):
    text = "Yes.\n\nYes. The old dog\nruns home.\nThe minister came\nlate.\n"

    output, errors = translate_file(text, "--splitting=wrapped", "--max-length=3")

    assert output.count("\n") == 6
    assert "cut off: lines 3, 5\n" in errors


@pytest.mark.parametrize("flags", [[], ["--json"], ["--partial"], ["--splitting=wrapped"]])
def test_translate_copies_fenced_code_block_verbatim(translate_file, flags):
    lines = translate_file("A dog.\n```\nA dog.\n```\n\n~~~\nA dog.\n", *flags).out.splitlines()

    actual = [json.loads(line)["text"] for line in lines] if "--json" in flags else lines
    assert actual == ["Ein Hund.", "```", "A dog.", "```", "", "~~~", "Ein Hund."]


@pytest.mark.parametrize(
    ("flags", "expected_status"),
    [
        (["--max-length=2", "--fail-on=empty,Cut_Off"], 3),
        (["--max-length=2", "--fail-on=empty"], 0),
        (["--fail-on=any"], 0),
    ],
)
def test_translate_fail_on_sets_exit_status(translate_file, flags, expected_status):
    translate_file("The old dog runs.", *flags, status=expected_status)


def test_translate_replaces_output_file_atomically(translate_file, tmp_path):
    output_path = tmp_path / "output.txt"
    output_path.write_text("original")
    output_path.chmod(0o640)

    translate_file("A dog.\n" + "the " * 600, "--raw", "-o", output_path, status=1)
    assert output_path.read_text() == "original"

    assert translate_file("A dog.", "-o", output_path).out == ""
    assert output_path.read_text() == "Ein Hund.\n"
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o640

    # The output may be the input, and no temporary file remains.
    translate_file("A dog.", "-o", tmp_path / "input.txt")
    actual = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert actual == {"input.txt": "Ein Hund.\n", "output.txt": "Ein Hund.\n"}


def test_translate_exits_quietly_on_broken_pipe(server, tmp_path):
    input_path = tmp_path / "input.txt"
    input_path.write_text("The old dog runs.\n" * 3000)
    command = [sys.executable, "-m", "dragoman.cli", "translate", "--server", server.address]
    command += ["-i", input_path, "--max-length=2"]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(timeout=100) == 141
        assert process.stderr.read().count("\n") == 1  # Only the provenance line.


@pytest.mark.parametrize(
    "long_line",
    ["x" * 2_300_000, "他" * 1_500_000, "```\n" + "x" * 2_600_000 + "\n```"],
    ids=["characters", "bytes", "fenced"],
)
def test_translate_rejects_only_the_oversized_line(run_cli, server, tmp_path, long_line):
    path = tmp_path / "input.txt"
    path.write_text(f"A dog runs.\n{long_line}\nA dog runs.\n", encoding="utf-8")

    output = run_cli("translate", "-i", path, f"--server={server.address}", status=1)

    first_line, *middle_lines, last_line = output.out.splitlines()
    assert "Hund" in first_line
    assert last_line == first_line
    assert middle_lines in ([""], ["```", "", "```"])
    assert f"line {2 + middle_lines.index('')}: the text exceeds the limit" in output.err
