from tests.harness.zeromq import client, connect, queue  # noqa: F401
