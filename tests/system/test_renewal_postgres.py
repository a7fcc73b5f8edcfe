"""`keepwhile restart`, with the data in PostgreSQL."""

import re
from contextlib import closing

import pytest

from keepwhile.client import Client
from tests.harness.launching import Shell, gone
from tests.harness.postgres import postgres  # noqa: F401
from tests.system.cluster.traffic import Traffic


@pytest.mark.long
def test_a_restart_under_load_keeps_clients_and_transient_messages(tmp_path, postgres):  # noqa: F811
    database = postgres.create_database()
    with closing(Shell(tmp_path)) as shell:
        config = shell.folder / "keepwhile.toml"
        config.write_text(f"storage = '{database}'")
        up = shell.up("--config", config)
        before = shell.ready()
        assert postgres.sql("SELECT relname FROM pg_stat_user_tables", database.split("/")[-1])
        with shell.connect() as connection, Client(shell.place.zmq_url) as client:
            channel = connection.channel()
            channel.confirm_delivery()
            own = channel.queue_declare("", exclusive=True).method.queue
            for body in (b"held", b"waiting"):
                channel.basic_publish("", own, body)
            held = channel.basic_get(own)[0]
            queues = [client.declare_queue(f"q{n}", durable=bool(n)).name for n in range(2)]
            with Traffic(shell.place, queues, persistent=False) as traffic:
                restart = shell.run("restart")
                assert (restart.returncode, restart.stderr) == (0, "")
                traffic.await_progress()
            assert gone(before["store-0"], before["scheduler-0"])
            channel.basic_ack(held.delivery_tag)
            assert channel.basic_get(own, auto_ack=True)[2] == b"waiting"
            assert channel.basic_get(own)[0] is None
        up.terminate()
        assert up.wait(60) == 0
        assert not re.search("WARNING|ERROR", shell.log())
