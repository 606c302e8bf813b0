"""The only code that imports ComfyUI. It does so inside functions, so the pack loads without it."""
