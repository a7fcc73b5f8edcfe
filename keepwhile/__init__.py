"""Keepwhile, a durable message broker."""

__version__ = "1.1.0"
