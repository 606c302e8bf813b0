import os

import planted
import pytest

from lora_spectra import load, save
from lora_spectra.lora.collection import resize_tasks


@pytest.fixture
def library(here, write):
    """Two LoRAs, a near copy below them, a PEFT folder, one for another model, and a bad file."""
    folder = here / "loras"
    (folder / "old").mkdir(parents=True)
    write(folder / "a.safetensors", planted.lora(1))
    write(folder / "old" / "a2.SAFETENSORS", planted.refactored(planted.lora(1)))
    write(folder / "other.safetensors", planted.lora(3, shapes=((50, 50),)))
    save(load("b.safetensors"), folder / "peft")
    (folder / "cut.safetensors").write_bytes((folder / "a.safetensors").read_bytes()[:900])
    (folder / "notes.txt").write_text("no LoRA")
    (folder / "old" / "circle").symlink_to(folder)
    return folder


def test_resize_goes_on_past_a_bad_file(run, library):
    for again in ("", "--force"):  # the second run must not take the first one's output as input
        text = run(f"resize loras -o loras/small --rank 2 {again}", status=1)
        assert f"4 done, 1 failed: loras{os.sep}cut.safetensors" in text
    made = sorted((library / "small").rglob("*.safetensors"))
    names = [path.relative_to(library / "small").with_suffix("").as_posix() for path in made]
    assert names == ["a", "old/a2", "other", "peft"]
    assert {x.rank for path in made for x in load(path).layers.values()} == {2}


def test_two_files_never_go_to_one_output(run, library):
    (library / "a.bin").write_bytes((library / "other.safetensors").read_bytes())
    report = run("resize loras -o small --rank 2 --force --json", status=1)
    assert "also goes to" in report["failed"][0]["message"]


def test_inspect_reports_each_file(run, library, here):
    report = run("inspect loras --json --html pages", status=1)
    assert [x["inputs"][0] for x in report["files"]] == [
        "a.safetensors",
        "a2.SAFETENSORS",
        "other.safetensors",
        "peft",
    ]
    assert [x["file"] for x in report["failed"]] == [f"loras{os.sep}cut.safetensors"]
    assert (here / "pages" / "old" / "a2.html").exists()
    assert 'href="./old/a2.html"' in (here / "pages" / "index.html").read_text("utf-8")
    (library / "cut.safetensors").unlink()
    assert run("inspect loras").endswith("4 done, 0 failed.\n")
    assert run("inspect loras/peft --json")["inputs"] == ["peft"]


def test_a_stray_configuration_does_not_hide_a_folder(run, library):
    (library / "adapter_config.json").write_text("{}")
    assert "4 done, 1 failed" in run("inspect loras", status=1)


def test_each_file_is_told_as_soon_as_it_is_done(run, library, monkeypatch):
    def interrupted(member, device):
        if member.path.name != "a.safetensors":
            raise KeyboardInterrupt
        return load(member.path)

    monkeypatch.setattr(resize_tasks, "load_member", interrupted)
    assert run("resize loras -o small --rank 2", status=130).startswith("Wrote small")


def test_compare_names_near_duplicates(run, library):
    report = run("compare loras --json", status=1)
    assert [x["inputs"] for x in report["near_duplicates"]] == [
        ["a.safetensors", f"old{os.sep}a2.SAFETENSORS"]
    ]
    other = report["inputs"].index("other.safetensors")
    assert report["cosine"][other] == [None, None, 1, None]
    assert f"a.safetensors and old{os.sep}a2.SAFETENSORS" in run("compare loras", status=1)


def test_an_empty_folder_or_a_file_as_output_is_an_error(run, library, here):
    (here / "empty").mkdir()
    assert "no LoRA" in run("inspect empty", status=1)
    assert "must be a folder" in run("resize loras -o out.safetensors --rank 2", status=1)
