"""The real store, gateway cores and scheduler in one thread, under seeded faults."""
