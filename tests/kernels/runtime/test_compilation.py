import json
import os
import re
import subprocess
import sys

import pytest
from needs import ROOT, missing

from lora_spectra import kernels
from lora_spectra.kernels.runtime import cards

CAPABILITIES = (75, 80, 86, 89, 90, 120)


def compile_for(capability, *job, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
    command = [sys.executable, ROOT / "tests/support/ahead_of_time.py", str(capability), *job]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.compiles
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles_and_fits(capability):
    if not kernels.HAS_TRITON:
        missing("Triton")
    compiled = compile_for(capability)
    source = "".join(path.read_text("utf-8") for path in (ROOT / "kernels").rglob("*.py"))
    card = cards.PROFILES[divmod(capability, 10)]
    unused = {"two_pass_kernel", "grade_kernel"} if card.fast_float64 else {"root_kernel"}
    unused |= set() if card.tensor_cores else {"branch_kernel", "split_kernel"}
    assert {x["name"] for x in compiled} == {*re.findall(r"def (\w+_kernel)\(", source)} - unused
    most = 1024 * card.shared_kilobytes
    assert [x for x in compiled if x["shared"] > most or x["leaks"]] == []


def test_a_launch_runs_once_and_only_code_that_suits_its_tensors():
    if not kernels.HAS_TRITON:
        missing("Triton")
    first, *others, last = (x["key"] for x in compile_for(90, "launch_on_other_tensors"))
    assert first == last
    assert len(others) == 2
    assert len({first, *others}) == 3


def test_a_launch_goes_to_the_card_of_its_tensors():
    if not kernels.HAS_TRITON:
        missing("Triton")
    assert len(compile_for(90, "launch_while_another_card_is_current")) == 1


def test_a_kernel_that_the_card_refuses_is_a_kernel_failure():
    if not kernels.HAS_TRITON:
        missing("Triton")
    with pytest.raises(AssertionError, match=r"KernelFailure: .*OutOfResources.*shared memory"):
        compile_for(90, "launch_what_the_card_refuses")


def test_a_loop_that_only_the_interpreter_gets_right_does_not_compile():
    if not kernels.HAS_TRITON:
        missing("Triton")
    with pytest.raises(AssertionError, match=r"assigns to \{.?'earlier"):
        compile_for(90, "launch_a_loop_that_triton_gets_wrong")


@pytest.mark.parametrize(
    ("job", "leaks"), [("launch_a_prone_product", False), ("launch_it_unguarded", True)]
)
@pytest.mark.compiles
def test_the_fault_of_triton_3_6_is_kept_out(tmp_path, job, leaks):
    folder = os.environ.get("TRITON_3_6_DIR") or missing("Triton 3.6 (TRITON_3_6_DIR)")
    [kernel] = compile_for(90, job, PYTHONPATH=folder, TRITON_CACHE_DIR=str(tmp_path))
    assert kernel["leaks"] == leaks


@pytest.mark.compiles
def test_triton_3_6_finds_a_cached_kernel_whatever_ran_before(tmp_path):
    folder = os.environ.get("TRITON_3_6_DIR") or missing("Triton 3.6 (TRITON_3_6_DIR)")
    first, second = (
        compile_for(90, job, PYTHONPATH=folder, TRITON_CACHE_DIR=str(tmp_path))
        for job in ("launch_two_steps", "launch_them_the_other_way_round")
    )
    assert len(first) == 2
    assert first == second[::-1]


def test_guards_that_overlap_keep_the_hook_until_the_last_has_left(monkeypatch):
    if not kernels.HAS_TRITON:
        missing("Triton")
    from lora_spectra.kernels.runtime import compiler

    knobs, called, stages = compiler.triton.knobs.runtime, [], {"ptx": lambda code, _: code}
    monkeypatch.setattr(compiler, "_AFFECTED", True)
    monkeypatch.setattr(knobs, "add_stages_inspection_hook", own := lambda *_: called.append(1))
    first, second = compiler.sound_compiler(), compiler.sound_compiler()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        knobs.add_stages_inspection_hook(None, stages)
    assert stages["ptx"]("shl nuw nsw <2 x i32>", None) == "shl <2 x i32>"
    assert called == [1]
    assert knobs.add_stages_inspection_hook is own
