"""RabbitMQ, Mosquitto and NATS, with their defaults but for limits that would cap a workload."""

import os
import re

from bench.brokers.base import Broker, accepts, free_port, output_of, version_in
from bench.brokers.programs import find_program
from bench.generator.link import LOOPBACK


class RabbitMQ(Broker):
    name = "RabbitMQ"
    plugins = "rabbitmq_mqtt,rabbitmq_stomp"
    more_settings = ""

    def start(self) -> None:
        server = find_program("rabbitmq-server", "rabbitmq", "rabbitmq-server=4.2.5")
        (self.folder / "plugins").write_text(f"[{self.plugins}].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {LOOPBACK}:{self.ports['amqp']}\n"
            f"mqtt.listeners.tcp.1 = {LOOPBACK}:{self.ports['mqtt']}\n"
            f"stomp.listeners.tcp.1 = {LOOPBACK}:{self.ports['stomp']}\n"
            f"distribution.listener.interface = {LOOPBACK}\n"
            "mqtt.prefetch = 2000\n"
            "mqtt.mailbox_soft_limit = 0\n"
            "log.file.level = warning\n"
            f"{self.more_settings}"
        )
        epmd_port = free_port()
        environment = {
            "PATH": f"{server.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": f"bench{epmd_port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": os.devnull,
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
        }
        # Our own epmd: the one that Erlang would start outlives the broker.
        self.spawn(["epmd"], environment)
        self.wait_until(lambda: accepts(epmd_port))
        self.spawn([server], environment)
        self.wait_until(lambda: "completed with" in self.output())
        self.wait_until(lambda: all(accepts(self.ports[p]) for p in ("amqp", "mqtt", "stomp")))
        self.version = version_in("".join(re.findall(r"RabbitMQ \d\S+", self.output())))


class Mosquitto(Broker):
    name = "Mosquitto"

    def start(self) -> None:
        server = find_program("mosquitto", "mosquitto", "mosquitto")
        self.version = version_in(output_of(server, "-h"))
        config = self.folder / "mosquitto.conf"
        config.write_text(
            f"listener {self.ports['mqtt']} {LOOPBACK}\n"
            "allow_anonymous true\n"
            "set_tcp_nodelay true\n"
            "max_inflight_messages 2000\n"
            "max_queued_messages 100000\n"
            "connection_messages false\n"
        )
        self.spawn([server, "-c", config])
        self.wait_until(lambda: accepts(self.ports["mqtt"]))


class Nats(Broker):
    name = "NATS"

    def start(self) -> None:
        server = find_program("nats-server", "nats", "nats-server")
        self.version = version_in(output_of(server, "-v"))
        self.spawn(
            [server, "-a", LOOPBACK, "-p", str(self.ports["own"]), "-js", "-sd", self.folder]
        )
        self.wait_until(lambda: "Server is ready" in self.output())
