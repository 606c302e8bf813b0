import tiny_loras

from lora_spectra import NODE_CLASS_MAPPINGS


def test_load_notices_a_changed_file_or_peft_config(loras):
    changed = NODE_CLASS_MAPPINGS["LoraSpectraLoad"].IS_CHANGED
    seen = [changed("a.safetensors"), changed("a.safetensors")]
    tiny_loras.write(loras / "a.safetensors", 9)
    seen.append(changed("a.safetensors"))
    (loras / "adapter_config.json").write_text("{}")
    assert len({*seen, changed("a.safetensors")}) == 3
