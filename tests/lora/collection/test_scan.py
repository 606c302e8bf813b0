import csv
import hashlib
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import planted
import pytest
import tiny_loras
import torch
from safetensors.torch import save_file

import lora_spectra as ls
from lora_spectra.lora.collection import members
from lora_spectra.lora.presentation.library import relative_rows


@pytest.fixture
def a():
    """lib/a and its disguises, an unrelated file, one for another model, and a bad one."""
    trigger = {"modelspec.trigger_phrase": "ink, wash"}
    save_file(tiny_loras.tensors(0), "lib/a.safetensors", trigger)
    tags = {"ss_tag_frequency": json.dumps({"10_cat": {"tabby": 9, "sofa": 2}, "x": 1})}
    save_file(tiny_loras.tensors(1), "lib/b.safetensors", tags)
    a = ls.load("lib/a.safetensors")
    ls.save(a, "lib/old/split.safetensors", dialect="diffusers", dtype=torch.float8_e4m3fn)
    ls.save(ls.resize(a, rank=5)[0], "lib/old/cut.safetensors", dialect="kohya")
    ls.save(ls.reweight(a, strength_model=0.1), "lib/weak.safetensors")
    shutil.copy("lib/b.safetensors", "lib/old/b copy.safetensors")
    ls.save(planted.lora(1), "lib/other.safetensors")
    Path("lib/bad.safetensors").write_text("<html>")
    Path("lib/old/circle").symlink_to("..")
    return a


GROUPS = [
    ["a.safetensors", "old/cut.safetensors", "old/split.safetensors", "weak.safetensors"],
    ["b.safetensors", "old/b copy.safetensors"],
]


def test_a_copy_is_not_shown_as_a_relative_too(a):
    report = ls.scan("lib")
    assert report["duplicates"] == GROUPS
    assert [row[0] for row in relative_rows(report)[1:]] == GROUPS[0]


def test_a_scan_lists_each_file_and_groups_the_same_loras(run, a):
    report = run("scan lib --json", status=1)
    files = {x["file"]: x for x in report["files"]}
    data = Path("lib/a.safetensors").read_bytes()
    assert files["a.safetensors"] == files["a.safetensors"] | {
        "bytes": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
        "rank": 8,
        "dtype": "fp32",
        "triggers": ["ink", "wash"],
        "loads": None,  # No released model is this small.
        "suggestion": ls.inspect(a)["suggestion"],
    }
    assert files["a.safetensors"]["family"].startswith("Flux")
    assert files["b.safetensors"]["triggers"] == ["tabby"]
    assert (files["other.safetensors"]["family"], files["other.safetensors"]["loads"]) == (
        None,
    ) * 2
    assert [x["file"] for x in report["failed"]] == ["bad.safetensors"]
    assert report["duplicates"] == GROUPS
    assert ls.scan("lib") == report and Path("cache/lora-spectra/index.sqlite").is_file()
    text = run("scan lib", status=1)
    assert report["copies"] == [{"files": GROUPS[1], "keep": "b.safetensors"}]
    assert "Removing 1 spare file frees 0.07 MB" in text
    assert re.search(r"weak.safetensors +1.000 +0.1× +1", text)
    run("scan lib --csv out.csv", status=1)
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = {x["file"]: x for x in csv.DictReader(file)}
    assert {name for name, x in rows.items() if x["copy_of"]} == {"old/b copy.safetensors"}
    assert float(rows["weak.safetensors"]["strength"]) == pytest.approx(0.1)


def test_the_exact_cosine_decides_what_is_a_duplicate():
    base = planted.lora(0)
    ls.save(base, "lib/base.safetensors")
    flat = [torch.cat([x.flatten() for x in planted.deltas(base).values()])]
    for seed, share in [(1, 0.3), (2, 0.36)]:
        noise = planted.lora(seed)
        size = sum(x.square().sum() for x in planted.deltas(noise).values()).sqrt()
        mixed, _ = ls.merge([base, noise], [1, share * flat[0].norm() / size])
        ls.save(mixed, f"lib/{seed}.safetensors")
        flat.append(torch.cat([planted.deltas(mixed)[name].flatten() for name in base.layers]))
    cosines = [float(torch.cosine_similarity(flat[0], x, dim=0)) for x in flat[1:]]
    assert 0.96 > cosines[0] > 0.95 > cosines[1] > 0.93
    assert ls.scan("lib")["duplicates"] == [["1.safetensors", "base.safetensors"]]
    matches = ls.similar("lib/base.safetensors", "lib")["matches"]
    assert [x["cosine"] for x in matches] == pytest.approx(cosines, abs=1e-5)


def test_only_new_and_changed_files_are_read_again(a, reads):
    os.remove("lib/bad.safetensors")
    first = ls.scan("lib")
    for names in reads.values():
        names.clear()
    os.rename("lib", "renamed")
    assert ls.scan("renamed")["files"] == first["files"]
    assert reads == {"loaded": [], "analysed": []}

    shutil.move("renamed/weak.safetensors", "renamed/old/moved.safetensors")
    dates = os.stat("renamed/b.safetensors")
    with open("renamed/b.safetensors", "r+b") as file:  # as large and as old as it was
        file.seek(-40000, os.SEEK_END)
        file.write(bytes(40000))
    if os.name == "posix":  # Windows gives no other date of a change than this one.
        os.utime("renamed/b.safetensors", ns=(dates.st_atime_ns, dates.st_mtime_ns))
    report = ls.scan("renamed")
    assert reads["analysed"] == ["b.safetensors"]
    assert "old/moved.safetensors" in report["duplicates"][0]


def test_a_peft_folder_is_read_again_when_its_configuration_changes():
    tensors = {f"base_model.model.fc.lora_{x}.weight": torch.eye(4) for x in "AB"}
    Path("lib/p").mkdir()
    save_file(tensors, "lib/p/adapter_model.safetensors")
    for alpha in (4, 12):
        Path("lib/p/adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": alpha}))
        assert ls.scan("lib")["files"][0]["norm"] == pytest.approx(alpha / 2)


def test_the_hash_is_the_files_whatever_it_holds():
    odd = {"none": torch.ones(0), "flag": torch.ones(3, dtype=torch.bool), "n": torch.tensor(7)}
    tensors = {key: x.bfloat16() for key, x in tiny_loras.tensors(0).items()}
    save_file(tensors | odd, "lib/mixed.safetensors")
    torch.save(tensors, "lib/torch.pt")
    hashes = [hashlib.sha256(x.read_bytes()).hexdigest() for x in sorted(Path("lib").iterdir())]
    assert [x["sha256"] for x in ls.scan("lib")["files"]] == hashes


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_a_pipe_or_a_dead_link_fails_alone():
    ls.save(planted.lora(1), "lib/a.safetensors")
    os.mkfifo("lib/pipe.safetensors")
    Path("lib/dead.safetensors").symlink_to("nowhere")
    report = ls.scan("lib")
    assert (len(report["files"]), len(report["failed"])) == (1, 2)


def test_text_from_files_stays_text_in_a_spreadsheet(run):
    words = {"=cmd|x": "'=cmd|x", "@a": "'@a", "1/2": "'1/2", "a;=1+1": "a;'=1+1", "墨": "墨"}
    words |= {x: x for x in ("水彩\u3000v2", "👩\u200d🎨 a\u200cb\xa0c")}
    for n, word in enumerate(words):
        lora = replace(planted.lora(n), metadata={"modelspec.trigger_phrase": word})
        ls.save(lora, f"lib/-{n}.safetensors")
    run("scan lib --csv out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [x["triggers"] for x in rows] == list(words.values())
    assert rows[0]["file"] == "'-0.safetensors"
    assert int(rows[0]["bytes"]) == os.path.getsize("lib/-0.safetensors")
    assert "--force" in run("scan lib --csv out.csv", status=1)
    assert "also goes to" in run("scan lib --csv x.txt --html x.txt", status=1)


def test_similar_gives_the_nearest_with_their_strengths(run, a):
    report = run("similar lib/a.safetensors --in lib --index own.db --json", status=1)
    found = {x["file"]: (x["cosine"], x["strength"]) for x in report["matches"]}
    assert list(found)[:3] == ["weak.safetensors", "old/split.safetensors", "old/cut.safetensors"]
    assert found["weak.safetensors"] == pytest.approx((1, 0.1), abs=1e-5)
    assert abs(found["b.safetensors"][0]) < 0.05
    assert not found.keys() & {"a.safetensors", "other.safetensors"}
    assert Path("own.db").is_file() and not Path("cache").exists()
    shutil.copy("lib/a.safetensors", "outside.safetensors")
    assert "a.safetensors" in run("similar outside.safetensors --in lib", status=1)


def test_similar_finds_a_copy_among_many_by_reading_few(reads):
    for seed in range(40):
        ls.save(planted.lora(seed), f"lib/{seed}.safetensors")
    ls.save(planted.refactored(planted.lora(27)), "query.safetensors")
    ls.scan("lib")
    reads["loaded"].clear()
    assert ls.similar("query.safetensors", "lib")["matches"][0]["file"] == "27.safetensors"
    assert len(set(reads["loaded"])) == 11


def test_a_checkpoint_or_junk_is_refused_before_it_is_hashed(run, monkeypatch):
    weights = {f"model.diffusion_model.blocks.{n}.proj.weight": torch.ones(8, 8) for n in range(9)}
    save_file(weights, "lib/model.safetensors")
    Path("lib/junk.safetensors").write_bytes(bytes(999))
    monkeypatch.setattr(members, "sha256_of", lambda file: pytest.fail(f"{file} was hashed"))
    for command in ("scan lib", "resize lib -o out --rank 1"):
        assert len(run(f"{command} --json", 1)["failed"]) == 2
