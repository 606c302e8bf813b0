"""LoRAs beside a running model: the one mechanism of `attach`, the Stack node and calibration."""
