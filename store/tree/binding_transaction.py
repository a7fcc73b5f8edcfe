"""Deleting bindings and auto-delete exchanges while they carry no keep_while conditions.

Only for data folders in which `tie_binding_to_dest_with_keep_while_cond` is not enabled.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from keepwhile.actors.model.records import Binding, Exchange, Node, Topic
from keepwhile.actors.model.routing import Router
from keepwhile.store.tree.tree import Doomed, Tree, why_need_lost, why_use_ended


def add_bindings(doomed: Doomed, tree: Tree, router: Router) -> None:
    """Adds the bindings of doomed queues and exchanges, and exchanges that are left unbound."""
    bindings_lost: dict[int, int] = {}
    order = list(doomed)
    for going in order:
        record = tree.by_id[going].record
        if isinstance(record, (Topic, Exchange)):
            for binding_id in (*router.bindings_to(going), *router.bindings_from(going)):
                if binding_id not in doomed:
                    doomed[binding_id] = why_need_lost(record)
                    order.append(binding_id)
        elif isinstance(record, Binding) and record.source not in doomed:
            source = tree.get(Exchange, record.source)
            bindings_lost[record.source] = lost = bindings_lost.get(record.source, 0) + 1
            if source and source.auto_delete and lost == len(router.bindings_from(record.source)):
                doomed[record.source] = why_use_ended(record)
                order.append(record.source)


def add_conditions(tree: Tree) -> Iterator[Node]:
    """The flag's migration: yields each node as it should be, reading the tree afresh each time.

    Bindings come first, so that no exchange depends on a count of users that is still too low.
    """
    for binding_id, binding in tree.all(Binding):
        node = tree.by_id.get(binding_id)
        if node and not node.needs:
            yield replace(node, needs=(binding.source, binding.destination), uses=binding.source)
    for exchange_id, exchange in tree.all(Exchange):
        node = tree.by_id.get(exchange_id)
        if node and exchange.auto_delete and not node.while_used:
            yield replace(node, while_used=True)
