"""Merging any number of LoRAs into one."""
