"""What a client has declared, so that it can declare it again on a new connection."""

from typing import Any

from keepwhile.actors.model import native


class Declarations:
    def __init__(self) -> None:
        self._exchanges: dict[str, native.DeclareExchange] = {}
        self._queues: dict[str, native.DeclareQueue] = {}
        self._bindings: dict[tuple[str, str, bool, str, str], native.Bind] = {}

    def note(self, request: native.Request[Any]) -> None:
        """Takes account of a request that succeeded."""
        match request:
            case native.DeclareExchange():
                self._exchanges[request.exchange] = request
            case native.DeclareQueue():
                self._queues[request.queue] = request
            case native.Bind():
                self._bindings[_identity(request)] = request
            case native.Unbind():
                self._bindings.pop(_identity(request), None)
            case native.DeleteQueue():
                self._forget(request.queue, False)
            case native.DeleteExchange():
                self._forget(request.exchange, True)

    def consumer_left(self, queue: str) -> None:
        """This client's last consumer of a queue has gone, and an auto-delete queue with it."""
        if queue in self._queues and self._queues[queue].auto_delete:
            self._forget(queue, False)

    def _forget(self, name: str, is_exchange: bool) -> None:
        (self._exchanges if is_exchange else self._queues).pop(name, None)
        self._bindings = {
            identity: bind
            for identity, bind in self._bindings.items()
            if (bind.destination, bind.to_exchange) != (name, is_exchange)
            and not (is_exchange and bind.exchange == name)
        }

    def to_repeat(self, everything: bool) -> list[native.Request[Any]]:
        """What may have gone with the connection or the broker, or for another cluster, all."""
        exchanges = {
            name: each
            for name, each in self._exchanges.items()
            if everything or each.auto_delete or not each.durable
        }
        queues = {
            name: each
            for name, each in self._queues.items()
            if everything or each.exclusive or each.auto_delete or not each.durable
        }
        bindings = [
            bind
            for bind in self._bindings.values()
            if everything
            or bind.exchange in exchanges
            or bind.destination in (exchanges if bind.to_exchange else queues)
        ]
        return [*exchanges.values(), *queues.values(), *bindings]


def _identity(binding: native.Binding) -> tuple[str, str, bool, str, str]:
    arguments = repr(sorted(binding.arguments.items()))
    return (
        binding.exchange,
        binding.destination,
        binding.to_exchange,
        binding.routing_key,
        arguments,
    )
