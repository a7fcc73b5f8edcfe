"""What the broker is about: messages, records, policies, routing and errors. It does no I/O."""
