"""Which store serves what, and how a process finds that out."""
