"""Reading and writing LoRA files and checkpoints. What reads only headers imports no torch."""
