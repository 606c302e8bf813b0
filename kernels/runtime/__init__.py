"""What every kernel shares: dispatch, card profiles, launching, compiling, and tiles."""
