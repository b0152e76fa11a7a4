"""Reference implementations with standard libraries, each run as a process on the same cores."""
