"""Hands the core each protocol's codec for messages: the module `content` in its folder."""

import functools

from keepwhile.actors.model.vocabulary import Encoding
from keepwhile.gateway.amqp091 import content as amqp091
from keepwhile.gateway.amqp10 import content as amqp10
from keepwhile.gateway.core.encodings import Content, register
from keepwhile.gateway.mqtt import content as mqtt
from keepwhile.gateway.stomp import content as stomp
from keepwhile.gateway.zeromq import content as zeromq


@functools.cache
def register_contents() -> None:
    register(Encoding.AMQP091, Content(amqp091.decode, amqp091.encode))
    register(Encoding.AMQP10, Content(amqp10.decode, amqp10.encode))
    register(Encoding.MQTT, Content(mqtt.decode, mqtt.encode))
    register(Encoding.STOMP, Content(stomp.decode, stomp.encode))
    register(Encoding.NATIVE, Content(zeromq.decode, zeromq.encode))
