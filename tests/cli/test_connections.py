import pika

from tests.harness.support import unique


def test_connections_are_listed_by_client_user_and_protocol(cli, api):
    parameters = pika.URLParameters(api.broker.amqp_url_for(api.vhost))
    parameters.client_properties = {"connection_name": (name := unique("worker"))}
    with pika.BlockingConnection(parameters):
        assert name in cli(f"connections list --client {name} --of-user guest --protocol amqp")
        for option in ("--client other", "--of-user other", "--protocol mqtt"):
            assert cli.json(f"connections list {option}") == []
