"""Keepwhile's own client, over ZeroMQ. Only what this module exports is public."""

from keepwhile.actors.link.curve import KeyPair, create_key_file, read_key_file
from keepwhile.actors.model.native import Properties, QueueInfo
from keepwhile.actors.model.vocabulary import Code, Reason, Refused, Rejection
from keepwhile.client.asynchronous import AsyncClient
from keepwhile.client.blocking import Client, Consumer
from keepwhile.client.consumer import AsyncConsumer
from keepwhile.client.engine import ConnectionLost
from keepwhile.client.messages import Batch, Message
from keepwhile.client.publishing import BatchResult, NotAccepted, PublishResult

__all__ = [
    "AsyncClient",
    "AsyncConsumer",
    "Batch",
    "BatchResult",
    "Client",
    "Code",
    "ConnectionLost",
    "Consumer",
    "KeyPair",
    "Message",
    "NotAccepted",
    "Properties",
    "PublishResult",
    "QueueInfo",
    "Reason",
    "Refused",
    "Rejection",
    "create_key_file",
    "read_key_file",
]
