"""What a process needs of its machine: settings, logging, locks, ports and the clock."""
