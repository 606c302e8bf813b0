import hashlib
import os
import shutil
from pathlib import Path

import planted
import pytest
import tiny_loras
import torch
from needs import symlink
from planted import gap
from safetensors.torch import save_file

import lora_spectra as ls
from lora_spectra.cli import main
from lora_spectra.lora.collection import resize_tasks

ORIGINAL = "lora_spectra_original_sha256"
NAMES = ["a", "b", "kinds", "sub/c"]


@pytest.fixture(autouse=True)
def loras(here):
    """Files that shrink unequally well, by name."""
    for name, decay, rank in (("a", 0.6, 16), ("b", 0.9, 12), ("sub/c", 0.8, 24)):
        layers = [planted.layer(rank + i, x, rank, decay) for i, x in enumerate(planted.SHAPES)]
        ls.save(planted.of(*layers), f"lib/{name}.safetensors")
    ls.save(planted.every_kind()[0], "lib/kinds.safetensors")
    return {name: ls.load(f"lib/{name}.safetensors") for name in NAMES}


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def size(folder):
    return sum(map(len, contents(folder).values()))


def errors(loras, out="out"):
    return [gap(ls.load(f"{out}/{name}.safetensors"), lora) for name, lora in loras.items()]


@pytest.mark.parametrize("share", [0.25, 0.5, 0.8])
def test_a_total_holds_and_no_one_error_for_all_files_does_better(run, loras, share):
    total, before = round(share * size("lib")), contents("lib")
    report = run(f"resize lib -o out --total-mb {total / 1e6} --json")
    assert report["bytes"] == size("out") <= total and contents("lib") == before
    assert [x["error"] for x in report["files"]] == pytest.approx(errors(loras), abs=1e-5)
    better = run(f"resize lib -o better --max-error {0.95 * max(errors(loras))} --json")
    assert (
        sum(
            min(x["bytes"], len(before[f"{n}.safetensors"]))
            for n, x in zip(NAMES, better["files"], strict=True)
        )
        > 0.97 * total
    )


def test_real_files_use_up_a_total_and_get_one_error(run, data):
    shutil.rmtree("lib")
    shutil.copytree(data / "real", "lib", ignore=shutil.ignore_patterns("*.pt"))
    report = run("resize lib -o out --total-mb 4 --dry-run --json")
    found = [x["error"] for x in report["files"]]
    assert 3.95e6 < report["bytes"] <= 4e6 and min(found) > 0.9 * max(found)


@pytest.mark.parametrize(
    "limit",
    [
        "--rank 3",
        "--energy 0.9 --rank 5",
        "--max-error 0.1",
        "--max-error 0.1 --dtype bf16",
        "--size-mb 0.012 --dtype fp16",
        "--total-mb 0.08",
        "--total-mb 0.03 --dtype fp8",
        "--rank 3 --strength-model 2",
    ],
)
def test_a_dry_run_writes_nothing_and_the_real_run_matches_it(run, reads, limit):
    run(f"resize lib -o out --rank 1 --dry-run {''.join(limit.partition('--dtype')[1:])}")
    reads["loaded"].clear()
    dry = run(f"resize lib -o out {limit} --dry-run --json")
    assert not reads["loaded"] and not Path("out").exists()
    real = run(f"resize lib -o out {limit} --json")
    assert dry.keys() == real.keys() and dry["bytes"] == sum(x["bytes"] for x in dry["files"])
    for told, made in zip(dry["files"], real["files"], strict=True):
        assert told.keys() == made.keys()
        assert told["error"] == pytest.approx(made["error"], abs=0.01 if "fp8" in limit else 1e-3)
        assert 0 <= told["bytes"] - made["bytes"] < 1000
        assert [x["rank"] for x in told["layers"]] == [x["rank"] for x in made["layers"]]
        for field in told.keys() & {"output", "inputs", "action", "dtype", "dialect", "dropped"}:
            assert told[field] == made[field]


def test_a_dry_run_names_what_would_fail(run):
    command = "resize lib -o out --max-error 0.01 --dtype fp8 --json"
    assert run(f"{command} --dry-run", 1)["failed"] == run(command, 1)["failed"]


def test_what_would_not_shrink_or_cannot_be_read_is_copied_with_the_sidecars(run):
    save_file(tiny_loras.lokr(), "lib/lokr.safetensors")
    extras = {"bad.pt": 3000, "a.preview.png": 5000, "sub/c.civitai.info": 10, "bad.txt": 1}
    for name, length in {**extras, "readme.txt": 1, "ab.png": 1}.items():
        Path("lib", name).write_bytes(b"x" * length)
    report = run("resize lib -o out --total-mb 0.12 --json", 1)
    before, after = contents("lib"), contents("out")
    assert before.keys() - after.keys() == {"readme.txt", "ab.png"}
    assert all(after[name] == before[name] for name in [*extras, "lokr.safetensors"])
    assert {Path("lib/bad.pt"), Path("lib/lokr.safetensors")} <= {*map(Path, report["copied"])}
    assert [Path(x["file"]) for x in report["failed"]] == [Path("lib/bad.pt")]
    assert 0.11e6 < report["bytes"] == size("out") <= 0.12e6


def test_a_total_that_is_too_small_names_one_that_is_not(run):
    said = run("resize lib -o out --total-mb 0.001", 1)
    assert not Path("out").exists()
    least = float(said.split()[-2])
    assert run(f"resize lib -o out --total-mb {least} --json")["bytes"] <= least * 1e6


def test_a_total_with_room_for_all_loses_nothing(run, loras):
    run("resize lib -o out --total-mb 1e300")
    assert max(errors(loras)) < 1e-5


@pytest.mark.parametrize("limit", ["--energy 0.9", "--total-mb 0.07"])
def test_a_killed_run_resumes(run, loras, monkeypatch, limit):
    run(f"resize lib -o whole {limit}")
    real = resize_tasks.resize_file

    def killed(lora, *rest):
        if lora.name[:2] not in ("a.", "b."):
            Path("out", f".{'0' * 16}.partial").write_text("half a file")
            os.utime(Path("out", f".{'0' * 16}.partial"), (0, 0))
            raise KeyboardInterrupt
        return real(lora, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(resize_tasks, "resize_file", killed)
        run(f"resize lib -o out {limit}", 130)
    report = run(f"resize lib -o out {limit} --json")
    assert [x["action"] for x in report["files"]] == ["kept", "kept", "resized", "resized"]
    assert [x["error"] for x in report["files"]] == pytest.approx(errors(loras), abs=1e-5)
    assert report["bytes"] == size("out") and contents("out") == contents("whole")


def test_a_result_of_the_last_release_is_recognised(run):
    run("resize lib -o out --rank 2 --dtype fp16")
    mark = ls.load("out/a.safetensors").metadata["lora_spectra_run"]
    assert mark.startswith("f088c95471c49d53:")  # This is what 0.2.0 wrote for these settings.


def test_force_destroys_no_lora_in_the_output_folder(run):
    before = contents("lib")
    run("resize lib -o small --rank 1")
    said = run("resize small -o lib --rank 1 --force")  # The two folders are mixed up.
    assert {*before.values()} <= {*contents("lib").values()} and "restore lib" in said
    run("resize lib -o small --rank 1 --force")
    assert not Path("small/.originals").exists()


def test_no_output_reaches_an_input_through_a_link(run):
    before = contents("lib")
    Path("out").mkdir()
    symlink("out/sub", "../lib/sub")
    (failure,) = run("resize lib -o out --rank 1 --force --json", 1)["failed"]
    assert "would replace the input" in failure["message"] and contents("lib") == before


@pytest.mark.skipif(os.name != "posix", reason="needs a pipe that can be closed")
def test_a_closed_pipe_does_not_end_the_run(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr("sys.stdout", pipe)
        assert main(["resize", "lib", "-o", "out", "--rank", "1"]) == 0
    assert contents("out").keys() == contents("lib").keys()


def test_only_the_result_of_the_same_input_and_limit_is_kept(run):
    run("resize lib -o out --rank 2")
    assert len(run("resize lib -o out --rank 3 --json", 1)["failed"]) == 4
    shutil.copy("lib/b.safetensors", "lib/a.safetensors")
    (failure,) = run("resize lib -o out --rank 2 --json", 1)["failed"]
    assert Path(failure["file"]) == Path("lib/a.safetensors") and "--force" in failure["message"]


def test_originals_are_replaced_only_with_force(run):
    before = contents("lib")
    run("resize lib -o lib --total-mb 0.04", 1)
    assert contents("lib") == before


def test_a_second_resize_keeps_the_originals_hash_and_bounds_the_error_against_it(run, loras):
    run("resize lib -o once --max-error 0.1 --dtype fp16")
    for flag in ("--dry-run", ""):
        (warning,) = run(f"resize once -o out --max-error 0.2 --json {flag}")["files"][0][
            "warnings"
        ]
        bound = float(warning.split("at most ")[1].partition("%")[0]) / 100
        assert bound <= 0.3001
    twice = ls.load("out/a.safetensors")
    assert 0.2 < errors(loras)[0] <= bound
    assert twice.metadata[ORIGINAL] == hashlib.sha256(contents("lib")["a.safetensors"]).hexdigest()
    assert "shrunk before" in ls.resize(twice, rank=1, dtype=torch.float16)[1]["warnings"][0]
    merged, _ = ls.merge([twice, loras["b"]])
    assert ORIGINAL not in merged.metadata and not ls.resize(merged, rank=1)[1]["warnings"]


@pytest.mark.parametrize(
    "wrong", ["lib --total-mb 1 --rank 2", "lib/a.safetensors --rank 1 --dry-run", "lib --dry-run"]
)
def test_a_wrong_call(run, wrong):
    with pytest.raises(SystemExit, match="2"):
        run(f"resize {wrong} -o out.safetensors")


@pytest.mark.parametrize("limit", ["--total-mb 0.2", "--max-error 0.1", "--rank 2"])
@pytest.mark.skipif(os.name != "posix", reason="needs long paths, and names that are no text")
def test_odd_files_end_no_run(run, limit):
    plain, stem = tiny_loras.tensors(0), min(tiny_loras.LAYERS)
    odd = {
        "biases": {"diffusion_model.img_in.diff_b": torch.ones(8)},
        "zeros": {key: x * ("_up" not in key) for key, x in plain.items()},
        "dora": plain | {f"{stem}.dora_scale": torch.ones(1, 128)},
        os.fsdecode(b"no text \xff"): plain,
    }
    for name, tensors in odd.items():
        save_file(tensors, "lib/new")
        os.rename("lib/new", f"lib/{name}.safetensors")
    torch.save(plain, f"lib/{'x' * 250}.pt")  # its result's name would be too long
    assert len(run("scan lib --json --html page.html --csv table.csv")["files"]) == 9
    dry, real = (run(f"resize lib -o out {limit} --json {x}", 1) for x in ("--dry-run", ""))
    assert [x["file"][-4:] for x in real["failed"]] == ["x.pt"] and dry["failed"] == real["failed"]
    assert real["bytes"] == size("out") <= dry["bytes"]
    assert [x["action"] for x in dry["files"]] == [x["action"] for x in real["files"]]


def test_a_result_that_keeps_the_ending_sft_is_not_called_a_peft_folder(run):
    Path("short").mkdir()
    tiny_loras.write(Path("short/a.sft"), 0)
    printed = run("resize short -o short --rank 1 --force")
    assert "a.sft" in printed and "Wrote" in printed and "PEFT" not in printed
