"""The in-memory state from which each API process serves read requests."""
