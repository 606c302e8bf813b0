import pytest
import tiny_loras

import lora_spectra as ls


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_the_library_gives_the_chosen_lora_and_the_reports_of_scan_and_similar(run, load, loras):
    changed = ls.NODE_CLASS_MAPPINGS["LoraSpectraLibrary"].IS_CHANGED
    before = changed("a.safetensors")
    ls.save(ls.reweight(load("a"), strength_model=3), loras / "strong.safetensors")
    (loras / "bad.safetensors").touch()
    assert changed("a.safetensors") != before
    out = run("Library", lora_name="a.safetensors")
    wanted = ls.scan(loras) | ls.similar(loras / "a.safetensors", loras)
    for field in ("files", "failed", "duplicates", "matches"):
        assert out.report[field] == wanted[field] != []
    assert out.lora.name == "a.safetensors"
    assert out.panel["views"][1]["rows"][0] == ["strong.safetensors", "1.000", "3×"]


def test_history_takes_the_files_that_hold_its_text(run, loras):
    paths = [loras / f"Ink [v1]-{n}.safetensors" for n in (9, 10)]
    for path in paths:
        tiny_loras.write(path, 0)
    assert run("History", files="ink [v1]*safe").report == ls.history(paths)
    for text in ("", "-9"):
        with pytest.raises(ls.LoraError, match="two or more"):
            run("History", files=text)
