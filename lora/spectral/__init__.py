"""The spectral form, what to keep of it under a limit, and the cut."""
