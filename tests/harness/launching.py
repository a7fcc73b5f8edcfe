"""Runs the `keepwhile` command and the launchers as a user's shell would."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pika
import psutil

from keepwhile.actors.host.runtime import running_processes
from keepwhile.actors.host.settings_file import as_environment
from keepwhile.testing import Broker
from tests.harness.amqp091 import connect_pika
from tests.harness.support import eventually, unique


class Shell:
    """A folder and an environment with free ports, in which nothing runs yet."""

    def __init__(self, folder, programs=None):
        self.folder = folder
        self.place = Broker(test_clock=False)
        self.environ = as_environment(self.place.settings, os.environ)
        programs = programs or Path(sys.executable).parent
        self.environ["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
        self._started = []

    def run(self, *arguments, **variables):
        return subprocess.run(
            ["keepwhile", *map(str, arguments)],
            cwd=self.folder,
            env=self.environ | variables,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def start(self, *command, **options):
        with (self.folder / "log").open("a") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
            process = subprocess.Popen(command, cwd=self.folder, env=self.environ, **options)
        self._started.append(process)
        return process

    def up(self, *arguments, **options):
        process = self.start(
            "keepwhile", "up", *arguments, stdout=subprocess.PIPE, text=True, **options
        )
        with process.stdout:
            line = process.stdout.readline()
        assert line.startswith("ready "), self.log()
        assert f"amqp://127.0.0.1:{self.place.amqp_port}" in line.split()
        return process

    def log(self):
        return (self.folder / "log").read_text()

    def status(self):
        answer = self.run("status", "--json")
        return {process["name"]: process for process in json.loads(answer.stdout)["processes"]}

    def ready(self):
        """The pids of the ready processes. Quicker than `status`, for polling."""
        return {one.name: one.pid for one in running_processes(self.place.settings) if one.ready}

    def await_ready(self, gateways):
        eventually(lambda: self.ready().keys() == names(gateways))
        return self.ready()

    def connect(self):
        return connect_pika(self.place)

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.kill()
            process.wait()
        for process in running_processes(self.place.settings):
            with suppress(psutil.NoSuchProcess):
                psutil.Process(process.pid).kill()
        eventually(lambda: not running_processes(self.place.settings))
        self.place.close()


def names(gateways):
    return {"store-0", "scheduler-0", *(f"gateway-{number}" for number in range(gateways))}


def gone(*pids):
    def runs(pid):
        try:
            # Its first thread may be a zombie while others still hold its locks and sockets.
            process = psutil.Process(pid)
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        except psutil.NoSuchProcess:
            return False

    return not any(map(runs, pids))


def send(connection):
    """Publish one confirmed persistent message to a new queue. Its body is the queue's name."""
    queue = unique("launch")
    with connection.channel() as channel:
        channel.queue_declare(queue, durable=True)
        channel.confirm_delivery()
        channel.basic_publish("", queue, queue.encode(), pika.BasicProperties(delivery_mode=2))
    return queue


def receive(connection, queue):
    with connection.channel() as channel:
        return channel.basic_get(queue, auto_ack=True)[2].decode()


def assert_round_trips(connect, times=1):
    """With several gateways, some of these pairs of connections land on different ones."""
    for _ in range(times):
        with connect() as sender, connect() as receiver:
            queue = send(sender)
            assert receive(receiver, queue) == queue
