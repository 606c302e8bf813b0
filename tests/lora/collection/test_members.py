from lora_spectra.lora.collection.members import members


def test_a_folder_with_two_names_is_found_by_its_own(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "a.sft").touch()
    (tmp_path / "alias").symlink_to("real")
    assert members(tmp_path) == [tmp_path / "real" / "a.sft"]


def test_a_peft_folder_is_one_member_and_hidden_files_and_loops_are_none(tmp_path):
    peft = ["peft/adapter_config.json", "peft/adapter_model.bin"]
    for name in ("a.safetensors", "notes.txt", ".hidden.pt", "optimizer.pt", "deep/b.PT", *peft):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    assert members(tmp_path) == [tmp_path / x for x in ("a.safetensors", "deep/b.PT", "peft")]
