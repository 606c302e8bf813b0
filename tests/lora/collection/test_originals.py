"""A job that changes a folder loses no file and resizes none twice, and can be undone."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import planted
import pytest
import torch
from planted import gap
from safetensors.torch import load_file

import lora_spectra as ls
from lora_spectra.cli import main
from lora_spectra.lora.collection import resize_tasks
from lora_spectra.lora.files import transaction

IN_PLACE, A = "resize lib -o lib --force", Path("lib/a.safetensors")
STEPS = {"os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "open"}
watchers = []
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs links, modes or fork")


def audit(event, arguments):
    is_step = watchers and event in STEPS and "lib" in Path(str(arguments[0])).parts
    if is_step and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        watcher = watchers.pop()  # Its own steps do not count.
        try:
            watcher()
        finally:
            watchers.append(watcher)


sys.addaudithook(audit)


@contextmanager
def before_each_step(action):
    """Calls the action just before each change to the file system under `lib`."""
    watchers.append(action)
    try:
        yield
    finally:
        watchers.clear()


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(transaction, "_RETRY_SECONDS", (0,))
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def no_hard_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "not supported")

    return lambda: monkeypatch.setattr(os, "link", refuse)


def write(name, seed, rank=12, layers=1):
    """A safetensors file, a torch file or a PEFT folder, as the name says."""
    lora = planted.of(*(planted.layer(10 * seed + n, rank=rank, decay=0.8) for n in range(layers)))
    path = Path("lib", name)
    ls.save(lora, "new.safetensors" if path.suffix else path, force=True)
    path.parent.mkdir(exist_ok=True)
    if path.suffix.lower() == ".pt":
        torch.save(load_file("new.safetensors"), path)
    elif path.suffix:
        os.replace("new.safetensors", path)
    return lora


def everything(folder="lib"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def visible():
    return {name: data for name, data in everything().items() if ".originals" not in name}


def actions(report):
    return [x["action"] for x in report["files"]]


def copy_tree(source, target):
    """It keeps hard links, which a kill can leave behind."""
    copies = {}

    def copy(old, new):
        first = copies.setdefault(os.stat(old).st_ino, new)
        shutil.copy(old, new) if first == new else os.link(first, new)

    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, copy_function=copy)


def killed_states(run, command):
    """Runs the command. Then makes `lib`, in turn, what a kill at each step would have left."""
    states = {}

    def remember():
        # Half-written files have random names, and are all alike for our purpose.
        state = frozenset(x if ".partial" not in x[0] else "partial" for x in everything().items())
        if state not in states:
            copy_tree("lib", states.setdefault(state, f"state{len(states)}"))

    with before_each_step(remember):
        run(command)
    assert len(states) > 5
    finished = visible()
    for folder in states.values():
        yield finished, lambda folder=folder: copy_tree(folder, "lib")


JOBS = {
    "first": (None, f"{IN_PLACE} --rank 3"),
    "again": (f"{IN_PLACE} --rank 1", f"{IN_PLACE} --rank 3"),
    "taken back": (f"{IN_PLACE} --rank 1", f"{IN_PLACE} --rank 99"),
    "restore": (f"{IN_PLACE} --rank 1", "restore lib"),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", ["a.SAFETENSORS", "sub/a.pt", "peft", "exfat.sft"])
def test_a_kill_at_any_step_can_be_resumed_and_undone(run, no_hard_links, name, job):
    if name == "exfat.sft":
        no_hard_links()
    write(name, 1)
    before, (earlier, command) = everything(), JOBS[job]
    if earlier:
        run(earlier)
    for finished, kill in killed_states(run, command):
        kill()
        assert {*before.values()} <= {*everything().values()}
        run("restore lib")
        assert everything() == before
        kill()
        run(command)
        assert visible() == finished
        run("restore lib")
        assert everything() == before and not Path("lib/.originals").exists()


@pytest.mark.parametrize("limit", ["--energy 0.97", "--total-mb 0.0145"])
def test_a_kill_while_originals_are_discarded_resizes_nothing_twice(run, limit):
    write("a.safetensors", 1), write("peft", 2)
    command = f"{IN_PLACE} {limit} --discard-originals"
    for finished, kill in killed_states(run, command):
        kill()
        run(command)
        assert everything().keys() == finished.keys() == {"a.safetensors", "peft.safetensors"}
        assert everything() == finished or "total" in limit
        for path in Path("lib").glob("*.safetensors"):
            assert [step["command"] for step in ls.load(path).recipe].count("resize") == 1


def test_a_kill_while_copies_are_set_aside(run):
    write("a.safetensors", 1), write("sub/b.pt", 1)
    before = everything()
    for finished, kill in killed_states(run, "scan lib --set-aside"):
        kill()
        run("scan lib --set-aside")
        assert visible() == finished and [*finished] == ["a.safetensors"]
        run("restore lib")
        assert everything() == before


def at_each_step(run, job, action):
    """For each step of a job in turn, runs the job anew and calls the action before that step."""
    earlier, command = JOBS.get(job, (None, job))
    if earlier:
        run(earlier)
    copy_tree("lib", "start")
    for step in count():
        copy_tree("start", "lib")
        steps = count()
        with before_each_step(lambda steps=steps, step=step: action(next(steps) - step)):
            main(command.split())
        if next(steps) <= step:
            assert step > 5
            return
        yield


@pytest.mark.parametrize(
    "job", ["first", "again", "restore", f"{IN_PLACE} --rank 9 --discard-originals"]
)
def test_a_download_at_any_step_is_not_lost(run, job):
    lora = write("a.safetensors", 2)
    download = A.read_bytes()
    write("a.safetensors", 1)

    def save_download(steps_late):
        if not steps_late:
            Path("download").write_bytes(download)
            os.replace("download", A)

    for _ in at_each_step(run, job, save_download):
        run("restore lib")
        if "discard" in job:  # If it came in time, it was resized itself.
            assert gap(ls.load(A), lora) < 0.25
        else:
            assert A.read_bytes() == download


@pytest.mark.parametrize("job", ["first", "again", "restore"])
def test_a_disk_that_fails_from_any_step_on_loses_nothing(run, job):
    write("peft", 1)
    before = everything()

    def fail(steps_late):
        if 0 <= steps_late < 4:
            raise PermissionError(errno.EACCES, "It is used by another process")

    for _ in at_each_step(run, job, fail):
        run("restore lib")
        assert everything() == before


def test_a_file_that_is_open_keeps_its_place_and_its_finished_result(run, monkeypatch):
    lora, rename = write("a.safetensors", 1), os.rename

    def locked(source, target):
        if Path(source).name == A.name:
            raise PermissionError(errno.EACCES, "It is used by another process")
        rename(source, target)

    monkeypatch.setattr(os, "rename", locked)
    (failure,) = run(f"{IN_PLACE} --rank 9 --json", 1)["failed"]
    assert gap(ls.load(A), lora) < 1e-6 < gap(ls.load(failure["message"].split()[-1]), lora) < 0.2


@pytest.mark.parametrize(
    "second",
    [f"{IN_PLACE} --rank 1", "restore lib", "scan lib --set-aside", "restore lib/sub", "restore ."],
)
def test_a_second_run_is_refused_while_the_first_works(run, monkeypatch, second):
    write("sub/a.safetensors", 1)
    real, said = resize_tasks.resize_file, []

    def with_second_run(*arguments):
        said.append(run(second, 1))
        return real(*arguments)

    monkeypatch.setattr(resize_tasks, "resize_file", with_second_run)
    run(f"{IN_PLACE} --rank 2")
    assert "another run" in said[0]


@needs_posix
def test_real_processes_at_once_and_a_real_kill(run):
    for n in range(6):
        write(f"sub/{n}.safetensors", n)
    before = everything()
    run("resize lib -o wanted --rank 3")
    script = """
import os, random, signal, time
import lora_spectra.lora.collection.resize_folder
from lora_spectra.cli import main
for seed in range(6):
    children = []
    for folder, rank in (("lib", 1), ("lib", 2), ("lib/sub", 4)):
        if not (child := os.fork()):
            os._exit(main(f"resize {folder} -o {folder} --force --rank {rank}".split()))
        children.append(child)
    time.sleep(random.Random(seed).uniform(0.05, 0.4))
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    run(f"{IN_PLACE} --rank 3")
    assert visible() == everything("wanted")
    run("restore lib")
    assert everything() == before


def test_every_kind_of_file_is_stored_where_no_loader_or_scan_lists_it(run):
    names = ["a.safetensors", "B.SFT", "c.PT", "peft", "peft/checkpoint-5"]
    for seed, name in enumerate(names):
        write(name, seed)
    shutil.copy("lib/c.PT", "lib/peft/adapter_model.bin")
    Path("lib/peft/training_args.bin").write_text("settings")
    before, said = everything(), run(f"{IN_PLACE} --rank 2")
    results = {"a.safetensors", "B.SFT", "c.safetensors", "peft.safetensors"}
    results.add("peft/checkpoint-5.safetensors")
    assert visible().keys() == results | {"peft/training_args.bin"}
    assert {Path(x).suffix for x in everything().keys() - visible()} == {".original", ".json"}
    assert {x["file"] for x in ls.scan("lib")["files"]} == results
    report = run(f"{IN_PLACE} --rank 2 --json")
    assert actions(report) == ["kept"] * 5
    assert report["originals_bytes"] == sum(map(len, before.values())) - len("settings")
    assert (
        f"take {report['originals_bytes'] / 1e6:.2f} MB" in said and "--discard-originals" in said
    )
    assert len(run("restore lib --json")["restored"]) == 5 and everything() == before


def test_errors_never_add_up_and_a_new_file_does_not_pay_for_the_others(run):
    loras = {n: write(f"{n}.safetensors", n, layers=2) for n in range(5)}
    run(f"{IN_PLACE} --total-mb 0.012")  # A mistyped total.
    os.remove("lib/0.safetensors")
    del loras[0]
    loras[9] = write("9.safetensors", 9, layers=8)
    dry, report = (
        run(f"resize lib -o lib --total-mb 0.08 --json {x}") for x in ("--dry-run", "--force")
    )
    errors = [gap(ls.load(f"lib/{n}.safetensors"), lora) for n, lora in loras.items()]
    for told in (dry, report):
        assert [x["error"] for x in told["files"]] == pytest.approx(errors, abs=1e-4)
    assert max(errors) < 1.3 * min(errors)
    assert report["bytes"] == sum(map(len, visible().values())) <= 0.08e6
    run(f"{IN_PLACE} --total-mb 100")
    assert all(gap(ls.load(f"lib/{n}.safetensors"), x) < 1e-6 for n, x in loras.items())


def test_a_dry_run_in_place_changes_nothing(run):
    write("a.safetensors", 1)
    before = everything()
    assert "Would write" in run("resize lib -o lib --dry-run --discard-originals --rank 9")
    assert everything() == before and os.listdir("lib") == ["a.safetensors"]


def test_another_file_in_a_results_place_is_a_new_original(run):
    write("a.safetensors", 1)
    first = A.read_bytes()
    run(f"{IN_PLACE} --rank 2")
    new = write("a.safetensors", 2)
    second = A.read_bytes()
    report = run(f"{IN_PLACE} --rank 2 --json")
    assert gap(ls.load(A), new) == pytest.approx(report["files"][0]["error"], abs=1e-5)
    report = run("restore lib --json")
    assert report["restored"] == report["left"] == ["a.safetensors"] and A.read_bytes() == second
    A.rename("lib/b.safetensors")
    run("restore lib")
    assert everything() == {"a.safetensors": first, "b.safetensors": second}


def test_a_result_that_was_edited_is_not_overwritten(run):
    write("a.safetensors", 1)
    run(f"{IN_PLACE} --rank 2")
    A.write_bytes(edited := A.read_bytes()[:-1] + b"\x01")
    assert "rename those files" in run("restore lib") and A.read_bytes() == edited


def test_a_result_that_was_moved_keeps_its_original(run):
    lora = write("a.pt", 1)
    original = everything()["a.pt"]
    run(f"{IN_PLACE} --rank 1")
    Path("lib/styles").mkdir()
    A.rename("lib/styles/ink.safetensors")
    run("resize lib/styles -o lib/styles --force --rank 9")
    assert gap(ls.load("lib/styles/ink.safetensors"), lora) < 0.2
    run("restore lib")
    assert everything() == {"styles/ink.pt": original}


def test_a_result_stays_if_its_original_was_deleted_by_hand(run):
    write("a.safetensors", 1)
    run(f"{IN_PLACE} --rank 2")
    results = visible()
    next(Path("lib").rglob("*.original")).unlink()
    assert "no originals" in run("restore lib") and everything() == results


def test_results_that_are_copies_can_be_set_aside_and_all_is_undone(run):
    write("a.safetensors", 1), write("sub/a.safetensors", 1)
    before = everything()
    run(f"{IN_PLACE} --rank 2")
    assert run("scan lib --set-aside --json")["set_aside"] == ["sub/a.safetensors"]
    run(f"{IN_PLACE} --rank 3")
    run("restore lib")
    assert everything() == before


@pytest.mark.parametrize(
    "damage", ["{", {"format": 2}, {"files": {"a.safetensors.original": "../x"}}]
)
def test_a_record_that_cannot_be_trusted_moves_and_deletes_nothing(run, damage):
    write("a.safetensors", 1)
    run(f"{IN_PLACE} --rank 9")
    record = Path("lib/.originals/0001/record.json")
    record.write_text("{" if damage == "{" else json.dumps(json.loads(record.read_text()) | damage))
    before = everything(".")
    for flag in ("", "--discard-originals"):
        assert "damaged" in run(f"restore lib {flag}", 1) and everything(".") == before


@pytest.mark.parametrize(
    ("limit", "action"),
    [
        ("--rank 23", "copied"),
        ("--size-mb 1", "copied"),
        ("--rank 24 --dtype fp32", "copied"),
        ("--rank 20", "resized"),
        ("--size-mb 0.0305", "resized"),
        ("--total-mb 0.0305", "resized"),
        ("--rank 24 --strength-model 2", "resized"),
    ],
)
def test_a_file_is_replaced_only_for_a_reason(run, limit, action):
    write("a.safetensors", 1, rank=24, layers=2)
    before = everything()
    for flag in ("--dry-run", ""):
        assert actions(run(f"{IN_PLACE} {limit} --json {flag}")) == [action]
    assert (everything() == before) == (action == "copied")


def test_originals_are_discarded_only_for_good_results(run):
    write("a.safetensors", 1, rank=2), write("b.safetensors", 2)
    before = everything()
    assert "b.safetensors (" in run(f"{IN_PLACE} --rank 2 --dtype fp16 --discard-originals", 1)
    assert everything() == before
    run(f"{IN_PLACE} --rank 2")
    before = everything()
    for command in (f"{IN_PLACE} --rank 2", "restore lib"):
        assert "25%" in run(f"{command} --discard-originals", 1) and everything() == before
    run(f"{IN_PLACE} --max-error 0.2")
    results = visible()
    assert run("restore lib --discard-originals --json")["discarded"] == ["b.safetensors"]
    assert everything() == results
    # This error is allowed by itself, but not on top of the first.
    assert "25%" in run(f"{IN_PLACE} --max-error 0.24 --discard-originals", 1)
    assert everything() == results


@needs_posix
def test_links_and_what_lies_behind_them_stay_as_they_are(run):
    write("a.safetensors", 1), write("old.pt", 2), write("far/b.safetensors", 3)
    os.rename("lib/far", "far")
    links = {"to_a.sft": "a.safetensors", "to_old.pt": "old.pt", "far": "../far"}
    links["to_b.sft"] = "../far/b.safetensors"
    for name, target in links.items():
        Path("lib", name).symlink_to(target)
    os.link(A, "hard.safetensors")
    os.symlink("lib", "same")
    before, outside = everything(), everything("far")
    report = run("resize lib -o same --force --rank 2 --json")
    assert [x["output"] for x in report["files"]] == [str(A)] and "links" in report["warnings"][0]
    assert report["originals_bytes"] == 0 and everything("far") == outside
    assert report["bytes"] == A.stat().st_size + len(before["old.pt"])
    assert all(Path("lib", x).is_symlink() and Path("lib", x).exists() for x in links)
    run("restore same")
    assert everything() == before and A.samefile("hard.safetensors")


@needs_posix
@pytest.mark.parametrize("job", ["resize --rank 2", "convert --dtype fp16"])
def test_a_peft_folder_stays_if_a_link_leads_to_its_weights(run, job):
    write("peft", 1)
    Path("lib/link.safetensors").symlink_to("peft/adapter_model.safetensors")
    before = everything()
    assert "because of links" in run(f"{job} lib -o lib --force")
    assert everything() == before


def test_no_sidecar_goes_along_that_is_private_or_fits_no_result(run):
    write("a.safetensors", 1)
    for name in ("a.preview.png", "a.safetensors.calibration"):
        Path("lib", name).write_text("a prompt")
    run("convert lib -o shared --strip-training"), run("resize lib -o small --rank 2")
    assert os.listdir("shared") == ["a.safetensors"]
    assert sorted(os.listdir("small")) == ["a.preview.png", "a.safetensors"]


@needs_posix
def test_owner_mode_and_date_stay(run):
    write("a.pt", 1)
    owner = (1234, 5678) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown("lib/a.pt", *owner), os.chmod("lib/a.pt", 0o440), os.utime("lib/a.pt", (9, 9))
    for command, path in ((f"{IN_PLACE} --rank 2", A), ("restore lib", "lib/a.pt")):
        run(command)
        status = os.stat(path)
        assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (*owner, 0o440)
    assert status.st_mtime == 9


def test_the_result_and_the_record_are_on_the_disk_before_an_original_moves(run, monkeypatch):
    write("a.safetensors", 1)
    synced, rename, seen = set(), os.rename, []

    def checked(source, target):
        if Path(source).name == A.name:
            seen.extend(x.name for x in Path(target).parent.iterdir() if x.stat().st_ino in synced)
        rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino))
    monkeypatch.setattr(os, "rename", checked)
    run(f"{IN_PLACE} --rank 2")
    assert sorted(seen) == ["record.json", "result.new"]
