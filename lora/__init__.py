"""What a LoRA is, and what can be done with one."""
