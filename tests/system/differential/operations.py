"""Seeded sequences of operations. An operation is the name of a `Player` method and its arguments.

What docs/compatibility.md lists as different, and what has no single right answer (which of two
consumers gets a message, say), is never generated.
"""

import random

QUEUES = ("q0", "q1", "q2")
EXCHANGES = ("x0", "x1", "x2")
KEYS = ("", "a", "b", "a.b", "a.b.c", "b.c", "a..c")
PATTERNS = (*KEYS, "#", "#", "*", "a.*", "a.#", "#.c", "*.b.#", "#.#")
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

    def message(self):
        self.published += 1
        direct = self.chance(0.5)
        properties = {"delivery_mode": self.pick(1, 2, 2), "headers": self.headers()}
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
        body = str(self.published) + "." * self.pick(0, 3, 8)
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
            (30, lambda: ("publish", *self.message())),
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
