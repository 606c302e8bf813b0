import os
import subprocess
import sys
from dataclasses import replace

import planted
import pytest

A = planted.lora(1)


MAIN = "from lora_spectra.cli import main; raise SystemExit(main())"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect missing.safetensors", "missing.safetensors"),
        ("inspect lroas/a.safetensors", f"lroas{os.sep}a.safetensors"),
        ("resize a.safetensors -o . --rank 1 --force", "ends in .safetensors"),
        ("inspect a.safetensors --html a.safetensors --force", "page.html"),
        ("inspect a.safetensors --device cuda:99", "cuda:99"),
        ("resize a.safetensors -o b.safetensors --rank 1", "--force"),
        ("resize a.safetensors -o a.safetensors --rank 1", "--force"),
        ("resize a.safetensors -o out.safetensors --size-mb 0.0001", "least possible"),
        ("resize a.safetensors -o out.safetensors --rank 1 --blocks mlp=0", "blocks.0, blocks.1"),
        (
            "align a.safetensors --to b.safetensors -o out --reference-out b.safetensors",
            "--force",
        ),
        ("merge a.safetensors b.safetensors -o out.safetensors --weights 1 nan", "not finite"),
        ("merge a.safetensors b.safetensors -o out.safetensors --weights 1 -1 --method tsv", "sum"),
    ],
)
def test_bad_input_is_one_line_and_status_1(run, here, command, message):
    before = {path: path.read_bytes() for path in here.iterdir()}
    text = run(command, status=1)
    assert message in text and text.count("\n") == 1
    assert {path: path.read_bytes() for path in here.iterdir()} == before


@pytest.mark.parametrize(
    "command",
    [
        "shrink a.safetensors",
        "resize a.safetensors -o out.safetensors",
        "resize a.safetensors -o out.safetensors --rank 0",
        "resize a.safetensors -o out.safetensors --energy 90",
        "resize a.safetensors -o out.safetensors --energy 0.9 --size-mb 1",
        "merge a.safetensors -o out.safetensors",
        "merge a.safetensors b.safetensors -o out.safetensors --weights 1",
        "merge a.safetensors b.safetensors -o out.safetensors --density 0.5",
        "align a.safetensors --to b.safetensors -o x.safetensors --reference-out ./x.safetensors",
        "compare a.safetensors",
    ],
)
def test_a_wrong_call_is_status_2(run, command):
    assert "usage" in run(command, status=2)


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--max-error 5%", "0.05"), ("--rank 2.5", "whole"), ("--weights 0.7,0.3", "0.7 0.3")],
)
def test_a_mistyped_number_is_told_its_form(run, flag, advice):
    text = run(f"merge a.safetensors b.safetensors -o out.safetensors {flag}", status=2)
    assert advice in text.splitlines()[-1]


def test_names_cannot_steer_the_terminal(run, write):
    write("odd.safetensors", replace(A, layers={"x\x1b[2J.0.q": A.layers[planted.name(0)]}))
    for text in (run("inspect odd.safetensors"), run("inspect", "no\x1b[2J", status=1)):
        assert "\x1b" not in text and r"\x1b[2J" in text


def test_a_terminal_gets_a_progress_bar_and_any_encoding_does(here, write):
    write("墨 ink.SAFETENSORS", A)
    ours, theirs = os.openpty()
    done = subprocess.run(
        [sys.executable, "-c", MAIN, "inspect", "墨 ink.SAFETENSORS"],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        check=True,
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(10_000)
    assert b"inspect:" in shown
    assert done.stdout.startswith(rb"\u58a8 ink")


def test_help_imports_no_torch(here):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", MAIN, "--help"], capture_output=True, text=True
    )
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "merge" in done.stdout and "argparse" in modules
    assert not modules & {"torch", "numpy", "triton"}
