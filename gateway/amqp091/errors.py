"""Errors in RabbitMQ's words: their reply codes, and whether they close a channel or more."""

from enum import IntEnum

from keepwhile.actors.model.vocabulary import Code, Refused


class Reply(IntEnum):
    NO_ROUTE = 312
    CONNECTION_FORCED = 320
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    SYNTAX_ERROR = 502
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541


# The first reply closes a channel, and the second a connection. None always closes the connection.
_REPLIES: dict[Code, tuple[Reply | None, Reply]] = {
    Code.NOT_FOUND: (Reply.NOT_FOUND, Reply.NOT_FOUND),
    Code.INVALID: (Reply.PRECONDITION_FAILED, Reply.SYNTAX_ERROR),
    Code.INEQUIVALENT: (Reply.PRECONDITION_FAILED, Reply.PRECONDITION_FAILED),
    Code.PRECONDITION_FAILED: (Reply.PRECONDITION_FAILED, Reply.PRECONDITION_FAILED),
    Code.LOCKED: (Reply.RESOURCE_LOCKED, Reply.RESOURCE_LOCKED),
    Code.EXCLUSIVE: (Reply.ACCESS_REFUSED, Reply.ACCESS_REFUSED),
    Code.UNAVAILABLE: (Reply.RESOURCE_LOCKED, Reply.CONNECTION_FORCED),
    Code.ACCESS_REFUSED: (Reply.ACCESS_REFUSED, Reply.ACCESS_REFUSED),
    Code.TOO_LARGE: (Reply.PRECONDITION_FAILED, Reply.FRAME_ERROR),
    Code.LIMIT: (Reply.PRECONDITION_FAILED, Reply.NOT_ALLOWED),
    Code.TIMEOUT: (Reply.PRECONDITION_FAILED, Reply.CONNECTION_FORCED),
    Code.LOGIN_FAILED: (None, Reply.ACCESS_REFUSED),
    Code.NO_VHOST: (None, Reply.NOT_ALLOWED),
    Code.NOT_IMPLEMENTED: (None, Reply.NOT_IMPLEMENTED),
    Code.MALFORMED: (None, Reply.FRAME_ERROR),
    Code.FORCED: (None, Reply.CONNECTION_FORCED),
    Code.SHUTDOWN: (None, Reply.CONNECTION_FORCED),
    Code.TAKEN_OVER: (None, Reply.CONNECTION_FORCED),
    Code.MOVED: (None, Reply.CONNECTION_FORCED),
    Code.INTERNAL: (None, Reply.INTERNAL_ERROR),
}


class Violation(Refused):
    """A breach of the protocol itself, which closes the connection with a reply of its own."""

    def __init__(self, reply: Reply, text: str) -> None:
        super().__init__(Code.MALFORMED, text)
        self.reply = reply


class Malformed(Violation):
    """These bytes do not decode."""

    def __init__(self, text: str) -> None:
        super().__init__(Reply.FRAME_ERROR, text)


def closes_connection(error: Refused) -> bool:
    return _REPLIES[error.code][0] is None


def channel_reply(error: Refused) -> tuple[Reply, str]:
    """Returns the code and text of a channel.close."""
    reply = _REPLIES[error.code][0]
    assert reply is not None
    return reply, f"{reply.name} - {error.text}"


def connection_reply(error: Refused) -> tuple[Reply, str]:
    """Returns the code and text of a connection.close."""
    reply = error.reply if isinstance(error, Violation) else _REPLIES[error.code][1]
    text = f"{reply.name} - {error.text}"
    if error.location and "amqp" in error.location:
        text += f" at {error.location['amqp']}"
    return reply, text
