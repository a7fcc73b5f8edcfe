"""The store's half of the jobs: listing the topics on which one is due, and doing its steps."""
