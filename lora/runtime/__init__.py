"""Running a job: the device, batches of layers, the memory budget, transfers and progress."""
