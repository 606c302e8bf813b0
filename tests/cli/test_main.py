import json
import os
import subprocess
import sys
from dataclasses import replace

import planted
import pytest
import torch
from needs import symlink

from lora_spectra import save
from lora_spectra.cli import main
from lora_spectra.lora.files import loading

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


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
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


LONG = "x" * 300


@pytest.mark.parametrize(
    "command",
    [
        "convert a.safetensors -o loop/out.safetensors --force",
        "convert a.safetensors -o loop --force",
        "resize . -o loop --rank 1 --force",
        "align a.safetensors --to b.safetensors -o loop --reference-out out.safetensors",
        "inspect . --html loop",
        "inspect loop",
        f"inspect {LONG}",
        f"inspect a.safetensors --html {LONG}.html",
        f"compare {LONG} a.safetensors",
        f"resize . -o {LONG} --rank 1",
        f"align a.safetensors --to b.safetensors -o out.safetensors --reference-out {LONG}",
        f"extract {LONG} a.safetensors -o out.safetensors --rank 1",
    ],
    ids=lambda command: command.replace(LONG, "LONG"),
)
def test_a_loop_of_links_or_an_endless_name_is_one_line(run, here, command):
    if "loop" in command:
        symlink("loop", "loop")
    before = sorted(os.listdir(here))
    text = run(command, status=1)
    assert text.count("\n") == 1 and "unexpected" not in text
    assert sorted(os.listdir(here)) == before


def test_a_wrong_call_cannot_steer_the_terminal(run):
    for text in (run("inspect a", "b\x1b[2J", status=2), run("compare", LONG + "\x1b", status=2)):
        assert "\x1b" not in text


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("method", ["sum", "procrustes", "tsv", "ties"])
@pytest.mark.parametrize("weights", ["1e20 1", "1e20 1e20", "1e37 1e37"])
def test_a_huge_weight_gives_a_report_or_a_refusal(here, capsys, weights, method, dtype):
    command = f"merge a.safetensors b.safetensors -o out.safetensors --json --weights {weights}"
    status = main([*command.split(), "--method", method, "--dtype", dtype])
    out, err = capsys.readouterr()
    assert "unexpected" not in err and (here / "out.safetensors").exists() == (status == 0)
    assert err.count("\n") == 1 if status else json.loads(out)["error"] < 0.01


@pytest.mark.parametrize("command", ["resize . -o out --rank 1", "inspect .", "compare ."])
def test_a_file_too_large_for_the_memory_ends_no_run(run, write, monkeypatch, command):
    def parse(tensors, keys, name, *rest):
        if name == "a.safetensors":
            torch.empty(2**60, dtype=torch.uint8)
        return real(tensors, keys, name, *rest)

    real = loading._build
    monkeypatch.setattr(loading, "_build", parse)
    write("c.safetensors", A)
    text = run(command, status=1)
    assert "2 done, 1 failed" in text and "a.safetensors: there is not enough memory" in text
    assert "not enough memory" in run("inspect a.safetensors", status=1)


@pytest.mark.parametrize("strength", ["1e20", "1e30"])
def test_a_huge_strength_is_rounded_at_the_usual_error(run, strength):
    save(planted.every_kind()[0], "kinds.safetensors")
    command = "convert kinds.safetensors -o out.safetensors --dtype bf16 --json --strength-model"
    assert 1e-3 < run(command, strength)["error"] < 1e-2


def test_wildcards_work_where_the_shell_leaves_them(run, here):
    (here / "v[1]").mkdir()
    for name in ("b", "a"):
        (here / f"{name}.safetensors").rename(here / "v[1]" / f"{name}[x].safetensors")
    report = run("merge v[1]/?[x].* -o out.safetensors --weights 1 2 --json")
    assert report["inputs"] == ["a[x].safetensors", "b[x].safetensors"]
    assert "none*" in run("check none*", status=1)
