"""Moving in from other brokers."""
