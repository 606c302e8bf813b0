"""Watching a running model: a LoRA beside its modules, what they are fed, what each is worth."""
