"""A job plans its writes before it makes any, and harms no file that it was not told to replace."""

import json
import os
import stat
from pathlib import Path

import pytest
import tiny_loras
import torch
from needs import symlink
from planted import gap
from safetensors.torch import load_file, save_file

from lora_spectra import LoraError, load, save
from lora_spectra.cli import main
from lora_spectra.lora.files import transaction

ALIGN = "align a.safetensors --to b.safetensors"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transaction, "_RETRY_SECONDS", (0, 0, 0))
    write("a.safetensors", 1)
    write("b.safetensors", 2)


@pytest.fixture
def run(capsys):
    def run(command, status):
        assert main([*command.split(), "--json"]) == status
        out, err = capsys.readouterr()
        assert "unexpected" not in err
        return json.loads(out) if status == 0 or "files" in json.loads(out) else err

    return run


def write(name, seed):
    path, tensors = Path(name), tiny_loras.tensors(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name == "adapter_model.bin":
        tensors = {
            key.replace("diffusion_model", "base_model.model"): x
            for key, x in tensors.items()
            if not key.endswith("alpha")
        }
        path.with_name("adapter_config.json").write_text('{"r": 8, "lora_alpha": 32}')
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("written", "name"), [("f/m.pt", "f/m.pt"), ("f/m/adapter_model.bin", "f/m")]
)
def test_a_folder_resized_in_place_replaces_a_file_only_with_its_own_result(run, written, name):
    write(written, 3)
    write("f/m.safetensors", 4)
    own, before = load("f/m.safetensors"), contents()
    report = run("resize f -o f --force --rank 4", 1)
    assert [Path(x["file"]) for x in report["failed"]] == [Path(name)]
    assert f"would replace the input f{os.sep}m.safetensors" in report["failed"][0]["message"]
    assert gap(load("f/m.safetensors"), own) == pytest.approx(report["files"][0]["error"], rel=1e-3)
    assert contents()[Path(written)] == before[Path(written)]


def test_an_output_never_lands_on_an_input_further_up(run):
    write("in/m.safetensors", 3)
    write("in/in/m.safetensors", 4)
    before = contents()
    report = run("resize in -o . --force --rank 8", 1)
    assert [Path(x["file"]) for x in report["failed"]] == [Path("in/in/m.safetensors")]
    assert before.items() <= contents().items()
    assert gap(load("m.safetensors"), load("in/m.safetensors")) < 1e-5


def test_an_output_never_lands_on_what_an_input_links_to(run):
    write("out/m.safetensors", 3)
    write("f/m.safetensors", 4)
    symlink("f/link.safetensors", "../out/m.safetensors")
    before = contents()
    assert len(run("resize f -o out --force --rank 2", 1)["failed"]) == 1
    assert before.items() <= contents().items()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert p -o p", "adapter_model.bin would stay"),
        ("convert a.safetensors -o p/adapter_model.safetensors", "adapter_model.bin would stay"),
        ("convert a.safetensors -o adapter_model.safetensors", "folder of other files"),
        (f"{ALIGN} -o q/ --reference-out q/adapter_model.safetensors", "also goes to"),
        (f"{ALIGN} -o q/ --reference-out a.safetensors/r.safetensors", "Not a directory"),
        (f"{ALIGN} -o q.safetensors/r.safetensors --reference-out q.safetensors", "regular file"),
        ("inspect p --html p/adapter_config.json", "page.html"),
        ("inspect odd.html --html odd.html", "would replace the input"),
    ],
)
def test_force_does_not_allow(run, command, message):
    write("p/adapter_model.bin", 3)
    write("odd.html", 4)
    before = contents()
    assert message in run(f"{command} --force", 1)
    assert contents() == before


def test_a_pair_is_written_together_or_not_at_all(run):
    save_file({k: x * 1e7 for k, x in load_file("b.safetensors").items()}, "b.safetensors")
    write("one.safetensors", 3)
    before = contents()
    command = f"{ALIGN} -o one.safetensors --reference-out two.safetensors --dtype fp16 --force"
    assert "two.safetensors" in run(command, 1)
    assert contents() == before


def test_a_pair_that_breaks_at_the_last_moment_is_named(run, monkeypatch):
    def replace(partial, path):
        if path.name == "b.safetensors":
            raise PermissionError(1, "Operation not permitted")
        real(partial, path)

    real = os.replace
    monkeypatch.setattr(os, "replace", replace)
    said = run(f"{ALIGN} -o a.safetensors --reference-out b.safetensors --force", 1)
    assert "a.safetensors is new and does not match" in said


def refuse(*_):
    raise PermissionError(13, "Access is denied")


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("name", ["new.safetensors", "new"])
def test_of_two_runs_for_one_name_the_later_fails(monkeypatch, name, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    commit, written = transaction.Transaction._commit, {}

    def other_run_ends_first(self):
        monkeypatch.setattr(transaction.Transaction, "_commit", commit)
        save(load("b.safetensors"), name)
        written.update({p: x for p, x in contents().items() if p.suffix != ".partial"})
        commit(self)

    monkeypatch.setattr(transaction.Transaction, "_commit", other_run_ends_first)
    with pytest.raises(LoraError, match=r"exists already.* kept as"):
        save(load("a.safetensors"), name)
    assert written.items() <= contents().items() and not list(Path().rglob("*.partial"))
    assert any("new" in str(path) for path in written)


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_rename_that_must_not_replace(monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    before = contents()
    with pytest.raises(FileExistsError):
        transaction.rename_new(Path("a.safetensors"), Path("b.safetensors"))
    assert contents() == before


@pytest.mark.parametrize("locked_for", [2, 99])
def test_a_locked_file_is_tried_again_and_the_result_is_never_thrown_away(monkeypatch, locked_for):
    tries, replace = iter(range(99)), os.replace
    monkeypatch.setattr(os, "replace", lambda *x: (refuse, replace)[next(tries) >= locked_for](*x))
    a, result = load("a.safetensors"), "b.safetensors"
    if locked_for == 2:
        save(a, result, force=True)
    else:
        with pytest.raises(LoraError, match="Access is denied") as caught:
            save(a, result, force=True)
        result = caught.value.cause.split()[-1]
    assert gap(load(result), a) < 1e-6


def test_data_is_on_the_disk_before_it_replaces_a_file_even_where_chmod_fails(monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_size))
    monkeypatch.setattr(os, "replace", lambda *x: events.append("replace") or replace(*x))
    report = save(load("a.safetensors"), "b.safetensors", force=True)
    assert events == [report["bytes"], "replace"]


def test_a_torch_file_is_not_opened_where_that_could_run_code(monkeypatch):
    write("old.pt", 3)
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    assert load("old.pt").layers
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu124")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was opened"))
    with pytest.raises(LoraError, match=r"old\.pt: .*update torch to 2\.6"):
        load("old.pt")


def test_a_bare_adapter_file_hides_none_of_its_neighbours(run):
    for seed, name in enumerate(("adapter_model", "x", "y")):
        write(f"f/{name}.safetensors", seed)
    run("resize f -o out --rank 2", 0)
    assert sorted(os.listdir("out")) == sorted(os.listdir("f"))
    assert len(run("inspect out", 0)["files"]) == 3


def test_loras_inside_a_peft_folder_are_found(run):
    for seed, name in enumerate(["adapter_model.bin", "x.safetensors", "step-5/adapter_model.bin"]):
        write(f"f/p/{name}", seed)
    Path("f/p/optimizer.pt").touch()
    names = [x["inputs"][0] for x in run("inspect f", 0)["files"]]
    assert names == ["p", "step-5", "x.safetensors"]
    for command in ("inspect f/p", "resize f/p -o out.safetensors --rank 1"):
        assert "x.safetensors, are left out" in run(command, 0)["warnings"][-1]


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
@pytest.mark.parametrize(
    ("command", "name"),
    [("convert a.safetensors -o", "b.safetensors"), ("inspect a.safetensors --html", "a.html")],
)
def test_a_replaced_file_keeps_its_mode(run, command, name):
    Path(name).touch()
    Path(name).chmod(0o600)
    before = Path(name).read_bytes()
    run(f"{command} {name} --force", 0)
    assert stat.S_IMODE(os.stat(name).st_mode) == 0o600 and Path(name).read_bytes() != before
