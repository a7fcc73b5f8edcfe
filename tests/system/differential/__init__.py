"""Runs the same random operations on RabbitMQ and on Keepwhile: `make differential`."""
