from lora_spectra.lora.collection.members import members


def test_a_peft_folder_is_one_member_and_hidden_files_and_loops_are_none(tmp_path):
    peft = ["peft/adapter_config.json", "peft/adapter_model.bin"]
    for name in ("a.safetensors", "notes.txt", ".hidden.pt", "deep/b.PT", *peft):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    assert members(tmp_path) == [tmp_path / x for x in ("a.safetensors", "deep/b.PT", "peft")]
