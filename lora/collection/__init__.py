"""Jobs on a folder of LoRAs: resizing them all, finding copies, and following a training run."""
