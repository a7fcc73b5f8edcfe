"""Commands on the tree."""

from typing import TYPE_CHECKING

from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import Declared, Deleted
from keepwhile.actors.model import records
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.store import tables
from keepwhile.store.handlers import LATER, handles
from keepwhile.store.handlers.topics import delete_if_expired
from keepwhile.store.peers import Peer
from keepwhile.store.topics import contents, describe
from keepwhile.store.topics.lifecycle import Use

if TYPE_CHECKING:
    from keepwhile.store.store import Store

_CELLS_PER_PAGE_MAX = 10_000


@handles(commands.Put)
def put(store: "Store", peer: Peer, command: commands.Put) -> Declared:
    record = command.record
    if isinstance(record, (records.Boot, records.Gateway, records.Flag)):
        raise Refused(Code.INVALID, f"only the store makes a {record.path[0]} node")
    if topic := store.topics.by_id.get(store.metadata.tree.id_at(*record.path)):
        delete_if_expired(topic)
    elif isinstance(record, records.Binding) and record.destination in store.topics.by_id:
        delete_if_expired(store.topics.by_id[record.destination])
    return store.metadata.put(record)


@handles(commands.Import)
def import_all(store: "Store", peer: Peer, command: commands.Import) -> None:
    store.metadata.import_all(command)


@handles(commands.Amend)
def amend(store: "Store", peer: Peer, command: commands.Amend) -> None:
    if topic := store.topics.by_id.get(command.topic):
        delete_if_expired(topic)
    store.metadata.amend(command)


@handles(commands.Delete)
def delete(store: "Store", peer: Peer, command: commands.Delete) -> Deleted:
    metadata, target = store.metadata, command.target
    node = (
        metadata.tree.by_id.get(target)
        if isinstance(target, int)
        else metadata.tree.by_path.get(target)
    )
    if node is None:
        return Deleted(0)
    record, messages = node.record, 0
    if node.id in store.topics.by_id:
        messages = _check_deletable(store, node.id, command)
    elif isinstance(record, records.Topic) and (command.if_unused or command.if_empty):
        raise Refused(Code.UNAVAILABLE, f"queue '{record.name}' has just moved; try again")
    bound = command.if_unused and metadata.router.bindings_from(node.id)
    if bound and isinstance(record, records.Exchange):
        text = f"exchange '{record.name}' in vhost '{record.vhost}' in use"
        raise Refused(Code.PRECONDITION_FAILED, text)
    if command.dry_run:
        removals = metadata.tree.removals(metadata.doomed(node.id, command.why))
        read = contents.may_read(store.topics.by_id, removals)
        messages = sum(_messages_of(store, each.node.id, read) for each in removals)
    else:
        removals = metadata.delete(node.id, command.why)
    return Deleted(len(removals), messages, removals if command.listed or command.dry_run else [])


@handles(commands.Condemn)
def condemn(store: "Store", peer: Peer, command: commands.Condemn) -> int:
    if command.topic not in store.topics.by_id:
        return 0
    messages = _check_deletable(store, command.topic, command.delete)
    if command.delete.dry_run:
        return _messages_of(store, command.topic, read=True)
    store.delete_topic(store.topics.by_id[command.topic], command.delete.why)
    return messages


def _messages_of(store: "Store", node_id: int, read: bool) -> int:
    """All that would go with a node, of what this store has."""
    topic = store.topics.by_id.get(node_id)
    if topic is None:
        return store.delays.waiting(node_id)
    return store.topics.guarded(topic, contents.count, topic, read) or 0


def _check_deletable(store: "Store", topic_id: int, command: commands.Delete) -> int:
    """Returns how many messages are ready."""
    topic = store.topics.use(topic_id, Use.DELETE)
    if not topic.untouched:
        store.topics.guarded(topic, topic.open)
    messages = describe.depth(topic)[0]
    if command.if_unused and topic.attached_count():
        raise Refused(Code.PRECONDITION_FAILED, f"{topic.label} in use")
    if command.if_empty and (messages or (topic.data is None and not topic.untouched)):
        raise Refused(Code.PRECONDITION_FAILED, f"{topic.label} not empty")
    return messages


@handles(commands.EnableFlag)
def enable_flag(store: "Store", peer: Peer, command: commands.EnableFlag) -> object:
    support = {each.name: each.flags for each in store.peers.by_address.values()}
    if store.membership is not None:
        support |= store.membership.flags_of_stores()
    store.metadata.flags.enable(command.name, support, peer.answer_later())
    return LATER


@handles(commands.WriteCells)
def write_cells(store: "Store", peer: Peer, command: commands.WriteCells) -> None:
    if command.if_accepted and peer.refused_in_frame:
        raise Refused(Code.PRECONDITION_FAILED, "a publish that came with it was not accepted")
    for write in command.writes:
        store.write_cell(write)


@handles(commands.ReadCells)
def read_cells(
    store: "Store", peer: Peer, command: commands.ReadCells
) -> list[tuple[bytes, bytes]]:
    if command.owner not in store.metadata.tree.by_id:
        return []
    if store.share.term:
        store.disk.owners.add(command.owner)  # Another store may have written the first cell.
    limit = min(command.limit, _CELLS_PER_PAGE_MAX)
    if command.levels:
        return tables.search(
            store.disk, command.owner, command.prefix, command.after, command.levels
        )
    return tables.page(store.disk, command.owner, command.prefix, command.after, limit)
