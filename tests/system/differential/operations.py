"""Seeded sequences of operations. An operation is the name of a `Player` method and its arguments.

What docs/compatibility.md lists as different, and what has no single right answer (which of two
consumers gets a message, say), is never generated.
"""

import random
from datetime import UTC, datetime
from decimal import Decimal

PUBLISHERS = 12
QUEUES = ("q0", "q1", "q2")
EXCHANGES = ("x0", "x1", "x2")
KEYS = ("", "a", "b", "a.b", "a.b.c", "b.c", "a..c")
PATTERNS = (*KEYS, "#", "#", "*", "a.*", "a.#", "#.c", "*.b.#", "#.#")
# Bodies end on either side of a frame's limit, and of the sizes at which the broker stops copying.
LARGE_SIZES = (4000, 4001, 16_384, 40_000, 131_064, 131_065, 300_000)
TEXT_PROPERTIES = (
    "content_type",
    "content_encoding",
    "correlation_id",
    "reply_to",
    "message_id",
    "type",
    "app_id",
)
BAD_ARGUMENTS = (
    {"x-max-length": -1},
    {"x-max-length": "1"},
    {"x-message-ttl": -5},
    {"x-expires": 0},
    {"x-overflow": "sideways"},
    {"x-max-priority": 300},
    {"x-queue-type": "odd"},
    {"x-dead-letter-routing-key": "alone"},
    {"x-single-active-consumer": "yes"},
)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.prefix = f"s{seed}."
        self.published = 0
        self.quorum = seed % 4 == 3
        # Most declares repeat these, or nearly all would fail as inequivalent.
        self.queues = {name: self.queue_options(name) for name in QUEUES}
        self.exchanges = {name: self.exchange_options() for name in EXCHANGES}

    def chance(self, probability):
        return self.random.random() < probability

    def classic_chance(self, probability):
        """For what RabbitMQ's quorum queues lack."""
        return not self.quorum and self.chance(probability)

    def pick(self, *choices):
        return self.random.choice(choices)

    def queue(self):
        return self.prefix + self.pick(*QUEUES)

    def exchange(self):
        return self.prefix + self.pick(*EXCHANGES)

    def queue_options(self, name):
        arguments = {}
        if self.chance(0.6):
            arguments["x-dead-letter-exchange"] = ""
            arguments["x-dead-letter-routing-key"] = f"{self.prefix}{name}.dead"
        if self.quorum:
            arguments |= {"x-queue-type": "quorum", "x-delivery-limit": self.pick(0, 1, 3)}
            return {"durable": True, "arguments": arguments}
        if self.chance(0.5):
            arguments |= self.pick({"x-max-length": self.pick(1, 2, 4)}, {"x-max-length-bytes": 20})
            arguments["x-overflow"] = self.pick("drop-head", "reject-publish", "reject-publish-dlx")
        if self.chance(0.3):
            arguments["x-max-priority"] = 3
        if self.chance(0.15):
            arguments["x-message-ttl"] = 3_600_000
        if self.chance(0.1):
            arguments["x-single-active-consumer"] = True
        flags = {
            "durable": self.chance(0.7),
            "auto_delete": self.chance(0.15),
            "exclusive": self.chance(0.1),
        }
        return {**flags, "arguments": arguments}

    def exchange_options(self):
        return {
            "exchange_type": self.pick("direct", "fanout", "topic", "topic", "headers"),
            "durable": self.chance(0.5),
            "auto_delete": self.chance(0.2),
            "internal": self.chance(0.1),
            "arguments": {"alternate-exchange": self.exchange()} if self.chance(0.3) else {},
        }

    def headers(self):
        return {name: self.pick(1, "one") for name in ("h", "i") if self.chance(0.5)}

    def binding(self):
        match = {"x-match": self.pick("all", "any"), **self.headers()} if self.chance(0.3) else {}
        return self.pick(*PATTERNS), match

    def text(self, length_max):
        return "".join(self.random.choices("abcxyz-_. /é漢", k=self.random.randint(1, length_max)))

    def value(self, depth=0):
        if depth < 2 and self.chance(0.25):
            items = [self.value(depth + 1) for _ in range(self.random.randrange(4))]
            return self.pick(items, {f"k{index}": item for index, item in enumerate(items)})
        number = self.random.getrandbits(self.pick(4, 30, 62))
        return self.pick(
            self.text(80),
            self.random.randbytes(number % 20),
            number,
            -number,
            self.chance(0.5),
            None,
            Decimal(number % 10_000).scaleb(-2),
            datetime.fromtimestamp(number % 2**31, UTC),
        )

    def content(self, large_chance):
        """A body and properties, such that no two messages look alike."""
        self.published += 1
        size = self.pick(0, 3, 8)
        if self.chance(large_chance):
            size = self.pick(*LARGE_SIZES) if self.chance(0.3) else self.random.randint(9, 1000)
        body = (b"%d " % self.published + self.random.randbytes(size))[: max(size, 5)]
        properties = {name: self.text(40) for name in TEXT_PROPERTIES if self.chance(0.3)}
        if self.chance(0.3):
            properties["timestamp"] = self.random.getrandbits(31)
        headers = {f"v{self.text(12)}": self.value() for _ in range(self.pick(0, 0, 2, 10))}
        if self.chance(0.1):
            # The broker cannot use these values of its own headers, so they are just headers.
            headers |= self.pick({"x-producer": "billing"}, {"x-delay": "soon"}, {"x-key": [1]})
        return body, properties | {"delivery_mode": self.pick(1, 2, 2), "headers": headers}

    def crowd(self):
        lists = [[self.content(0.9) for _ in range(self.pick(1, 3, 8))] for _ in range(PUBLISHERS)]
        return "crowd", self.prefix + "crowd", lists

    def message(self):
        direct = self.chance(0.5)
        body, properties = self.content(0.4)
        properties["headers"] |= self.headers()
        if self.classic_chance(0.3):
            properties["priority"] = self.pick(0, 1, 2, 4)
        if self.chance(0.15):
            properties["headers"][self.pick("CC", "BCC")] = [
                self.queue() if direct else self.pick(*KEYS)
            ]
        if self.chance(0.1):
            properties |= self.pick({"expiration": "600000"}, {"user_id": "guest"})
        if direct and self.chance(0.04):  # With two faults, either may be the one reported.
            properties |= self.pick({"expiration": "-1"}, {"user_id": "other"})
        route = ("", self.queue()) if direct else (self.exchange(), self.pick(*KEYS))
        return *route, body, properties, self.chance(0.5)

    def declare_queue(self, name):
        if self.chance(0.08):
            bad = {"durable": True, "arguments": self.pick(*BAD_ARGUMENTS)}
            return "declare_queue", self.prefix + "bad", bad
        options = self.queue_options(name) if self.chance(0.1) else self.queues[name]
        return "declare_queue", self.prefix + name, options

    def declare_exchange(self, name):
        options = self.exchange_options() if self.chance(0.15) else self.exchanges[name]
        return "declare_exchange", self.prefix + name, options

    def sequence(self, length):
        bound = [("queue_bind", self.queue(), self.exchange(), *self.binding()) for _ in range(5)]
        operations = [
            *(("declare_queue", f"{self.prefix}{name}.dead", {"durable": True}) for name in QUEUES),
            *map(self.declare_queue, QUEUES),
            *map(self.declare_exchange, EXCHANGES),
            *(("bind", *binding) for binding in bound),
        ]

        def bind(method, destination):
            bound.append((method, destination, self.exchange(), *self.binding()))
            return "bind", *bound[-1]

        def unbind():
            method, *binding = self.pick(*bound)
            return "bind", method.replace("bind", "unbind"), *binding

        weighted = (
            (30, lambda: ("publish", self.random.randrange(PUBLISHERS), *self.message())),
            (2, self.crowd),
            (2, lambda: ("transact", [self.message(), self.message()], self.chance(0.7))),
            (12, lambda: ("get", self.queue(), self.chance(0.3))),
            (
                14,
                lambda: (
                    "settle",
                    self.queue(),
                    self.pick("ack", "requeue", "drop"),
                    self.random.random(),
                    self.chance(0.3),
                ),
            ),
            (1, lambda: ("ack_unknown", self.queue())),
            (1, lambda: ("recover", self.queue())),
            (
                5,
                lambda: (
                    "consume",
                    self.queue(),
                    self.pick(0, 1, 2),
                    self.chance(0.2),
                    self.classic_chance(0.2),
                ),
            ),
            (3, lambda: ("cancel", self.queue())),
            (2, lambda: ("close_reader", self.queue())),
            (6, lambda: self.declare_queue(self.pick(*QUEUES))),
            (3, lambda: self.declare_exchange(self.pick(*EXCHANGES))),
            (5, lambda: bind("queue_bind", self.queue())),
            (2, lambda: bind("exchange_bind", self.exchange())),
            (3, unbind),
            (1, lambda: ("purge", self.queue())),
            (
                1.5,
                lambda: (
                    "delete_queue",
                    self.queue(),
                    self.classic_chance(0.3),
                    self.classic_chance(0.3),
                ),
            ),
            (1, lambda: ("delete_exchange", self.exchange(), self.chance(0.5))),
        )
        weights, makers = zip(*weighted, strict=True)
        operations += [make() for make in self.random.choices(makers, weights, k=length)]
        for name in QUEUES:
            queue = self.prefix + name
            operations += [("close_reader", queue), ("drain", queue), ("drain", f"{queue}.dead")]
        return operations

    @property
    def queue_names(self):
        return [f"{self.prefix}{name}{suffix}" for suffix in ("", ".dead") for name in QUEUES]

    @property
    def exchange_names(self):
        return [self.prefix + name for name in EXCHANGES]
