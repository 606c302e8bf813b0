"""Many files at once: the LoRAs in a folder, and jobs on them all."""
