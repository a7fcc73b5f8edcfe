"""Plays operations on one broker with pika, and records all that a client can see."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import pika
from pika.exceptions import (
    ChannelClosedByBroker,
    ConnectionClosedByBroker,
    NackError,
    UnroutableError,
)

from tests.system.differential.operations import PUBLISHERS


def digest(body):
    return body[:8], len(body), zlib.crc32(body)


def describe(method, properties, body):
    fields = {name: value for name, value in vars(properties).items() if value is not None}
    headers = fields.pop("headers", {})
    for death in headers.get("x-death", ()):
        del death["time"]
    route = method.exchange, method.routing_key
    return digest(body), method.delivery_tag, method.redelivered, route, fields, headers


class Reader:
    """Each queue is read on a channel of its own, so that its delivery tags have one order."""

    def __init__(self, channel):
        self.channel = channel
        self.held = {}  # By tag, the consumer that got it, or None for a get.
        self.consumer = None
        channel.add_on_cancel_callback(lambda _: setattr(self, "consumer", None))

    @property
    def mixed(self):
        """RabbitMQ settles several consumers' deliveries in no particular order."""
        return len(set(self.held.values())) > 1


class Client:
    """A connection, with a channel in confirm mode that is opened again after each error."""

    def __init__(self, url):
        self.connection = pika.BlockingConnection(pika.URLParameters(url))
        self._channel = None

    @property
    def channel(self):
        if self._channel is None or self._channel.is_closed:
            self._channel = self.connection.channel()
            self._channel.confirm_delivery()
        return self._channel


class Player(Client):
    def __init__(self, url, queues, exchanges, quorum):
        super().__init__(url)
        self.publishers = [Client(url) for _ in range(PUBLISHERS)]
        self.queues, self.exchanges = queues, exchanges
        # A quorum queue's reader holds one message at most: several come back in another order.
        self.quorum = quorum
        self.readers = {}
        self.deliveries = {}

    def reader(self, queue):
        if queue not in self.readers or self.readers[queue].channel.is_closed:
            self.readers[queue] = Reader(self.connection.channel())
        return self.readers[queue]

    def play(self, name, *arguments):
        self.deliveries = {}
        return self.attempt(getattr(self, name), *arguments)

    @staticmethod
    def attempt(action, *arguments):
        try:
            return action(*arguments)
        except ChannelClosedByBroker as error:
            return "channel closed", error.reply_code
        except ConnectionClosedByBroker as error:
            return "connection closed", error.reply_code

    def observe(self):
        """The counts, what exists, and what consumers got since the last operation began."""
        seen = {name: self.attempt(self.counts, name) for name in self.queues}
        seen |= {name: self.attempt(self.exists, name) for name in self.exchanges}
        for queue, reader in self.readers.items():
            if reader.channel.is_closed:
                continue
            if seen[queue] == ("channel closed", 404):
                # RabbitMQ would apply what it holds to a later queue of the same name.
                reader.channel.close()
            else:
                self.round_trip(reader.channel)
        while self.attempt(self.connection.process_data_events, 0):
            pass  # pika raises each channel's closing here a second time.
        return seen | {
            f"deliveries of {queue}": list(got) for queue, got in self.deliveries.items()
        }

    def counts(self, queue):
        return self.declare_queue(queue, {"passive": True})

    def exists(self, exchange):
        return bool(self.channel.exchange_declare(exchange, passive=True))

    @staticmethod
    def round_trip(channel):
        channel.exchange_declare("amq.direct", passive=True)

    def close(self):
        for publisher in self.publishers:
            if publisher.connection.is_open:
                publisher.connection.close()
        if self.connection.is_open:
            for queue in self.queues:
                self.channel.queue_delete(queue)
            self.connection.close()

    # Operations.

    def declare_queue(self, queue, options):
        declared = self.channel.queue_declare(queue, **options).method
        # RabbitMQ's quorum queues count a basic.get as a consumer.
        return declared.message_count, None if self.quorum else declared.consumer_count

    def declare_exchange(self, exchange, options):
        self.channel.exchange_declare(exchange, **options)

    def bind(self, method, *binding):
        getattr(self.channel, method)(*binding)

    def purge(self, queue):
        return self.channel.queue_purge(queue).method.message_count

    def delete_queue(self, queue, if_unused, if_empty):
        return self.channel.queue_delete(queue, if_unused, if_empty).method.message_count

    def delete_exchange(self, exchange, if_unused):
        self.channel.exchange_delete(exchange, if_unused)

    def publish(self, publisher, exchange, key, body, properties, mandatory):
        try:
            self.publishers[publisher].channel.basic_publish(
                exchange, key, body, pika.BasicProperties(**properties), mandatory
            )
        except UnroutableError as error:
            (returned,) = error.messages
            fields = vars(returned.properties)
            return "returned", returned.method.reply_code, digest(returned.body), fields
        except NackError:
            return "nack"
        return "ack"

    def crowd(self, queue, lists):
        """All publishers send at once. Only each one's own order is compared."""

        def send(publisher):
            return [
                self.publish(publisher, "", queue, body, fields | {"app_id": str(publisher)}, True)
                for body, fields in lists[publisher]
            ]

        kind = "quorum" if self.quorum else "classic"
        channel = self.connection.channel()
        channel.queue_declare(queue, durable=True, arguments={"x-queue-type": kind})
        with ThreadPoolExecutor(PUBLISHERS) as threads:
            answers = list(threads.map(send, range(PUBLISHERS)))
        received = [[] for _ in lists]
        deliveries = channel.consume(queue, inactivity_timeout=10)
        for _ in range(sum(map(len, lists))):
            method, properties, body = next(deliveries)
            if method is None:
                break
            channel.basic_ack(method.delivery_tag)
            received[int(properties.app_id)].append((digest(body), vars(properties)))
        channel.close()
        self.channel.queue_delete(queue)
        return answers, received

    def transact(self, messages, commit):
        channel = self.connection.channel()
        channel.tx_select()
        for exchange, key, body, properties, _ in messages:
            channel.basic_publish(exchange, key, body, pika.BasicProperties(**properties))
            self.round_trip(channel)
        channel.tx_commit() if commit else channel.tx_rollback()
        channel.close()

    def get(self, queue, auto_ack):
        reader = self.reader(queue)
        auto_ack = auto_ack or bool(self.quorum and (reader.held or reader.consumer))
        method, properties, body = reader.channel.basic_get(queue, auto_ack)
        if method is None:
            return None
        if not auto_ack:
            reader.held[method.delivery_tag] = None
        return describe(method, properties, body), method.message_count

    def drain(self, queue):
        return list(iter(lambda: self.get(queue, True), None))

    def settle(self, queue, how, place, multiple):
        reader = self.reader(queue)
        if not reader.held:
            return
        multiple = multiple and (how == "ack" or not reader.mixed)
        tag = list(reader.held)[int(place * len(reader.held))]
        for settled in [each for each in reader.held if each <= tag] if multiple else [tag]:
            del reader.held[settled]
        if how == "ack":
            reader.channel.basic_ack(tag, multiple)
        elif multiple:
            reader.channel.basic_nack(tag, True, how == "requeue")
        else:
            reader.channel.basic_reject(tag, how == "requeue")
        self.round_trip(reader.channel)

    def ack_unknown(self, queue):
        channel = self.reader(queue).channel
        channel.basic_ack(10**6)
        self.round_trip(channel)

    def recover(self, queue):
        reader = self.reader(queue)
        if not reader.mixed:
            reader.held.clear()
            reader.channel.basic_recover(requeue=True)

    def consume(self, queue, prefetch, auto_ack, exclusive):
        reader = self.reader(queue)
        if reader.consumer is not None or (self.quorum and reader.held):
            return

        def on_message(_channel, method, properties, body):
            self.deliveries.setdefault(queue, []).append(describe(method, properties, body))
            if not auto_ack:
                reader.held[method.delivery_tag] = method.consumer_tag

        reader.channel.basic_qos(prefetch_count=1 if self.quorum else prefetch)
        reader.consumer = reader.channel.basic_consume(queue, on_message, auto_ack, exclusive)

    def cancel(self, queue):
        reader = self.reader(queue)
        if reader.consumer is not None:
            reader.channel.basic_cancel(reader.consumer)
            reader.consumer = None

    def close_reader(self, queue):
        self.reader(queue).channel.close()
