"""Moves messages between this broker and others: shovels, federation links and MQTT bridges."""
