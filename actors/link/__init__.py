"""How processes talk: the catalogue of commands, their frames, and ZeroMQ sockets."""
