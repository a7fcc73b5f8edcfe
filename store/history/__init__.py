"""The recent past of messages: their failures, and the steps that traces record."""
