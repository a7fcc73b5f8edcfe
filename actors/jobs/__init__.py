"""When each job is due. The scheduler asks before it sends a step, and the store as it runs one."""
