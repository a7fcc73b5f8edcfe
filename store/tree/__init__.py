"""The tree: its records, their keep_while conditions, and feature flags."""
