"""Every change to the tree: checked, given its conditions, written, and announced."""

# Compiled by mypyc.

import contextlib
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from keepwhile.actors.cluster.map import Share
from keepwhile.actors.host.settings import Settings
from keepwhile.actors.link.commands import Amend, Declared, Import
from keepwhile.actors.link.frames import Delta
from keepwhile.actors.model import records
from keepwhile.actors.model.flags import KEEP_WHILE_BINDINGS
from keepwhile.actors.model.policy import Policies
from keepwhile.actors.model.records import Binding, Exchange, Node, Record, Removal, Topic
from keepwhile.actors.model.routing import Router
from keepwhile.actors.model.vocabulary import TAKEN_OVER, Code, Refused, not_found
from keepwhile.store.disk import STORE_OWNER, Disk, Key
from keepwhile.store.metadata import binding_transaction
from keepwhile.store.metadata.flags import Flags
from keepwhile.store.metadata.tree import Doomed, Tree
from keepwhile.store.metadata.validation import check_equivalent, validated
from keepwhile.store.storage import OutcomeUnknown

BUILT_IN_EXCHANGES = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.headers": "headers",
    "amq.match": "headers",
    "amq.topic": "topic",
}

_CHANGES_KEPT = 50_000

# Gets what one command put and removed, and what gateways must hear of it. All that follows from
# a change starts here.
Listener = Callable[[list[Node], list[Removal], Delta | None], None]


class Metadata:
    def __init__(self, disk: Disk, settings: Settings, share: Share, on_change: Listener) -> None:
        self._disk = disk
        self._share = share
        self._on_change = on_change
        self.tree = Tree()
        counters, nodes = disk.read_tree()
        for node in nodes:
            if share.has_tree or node.record.replicated:
                self.tree.add(node)
        self.policies = Policies(self.tree, settings.default_policy)
        self.router = Router(self.tree, self.policies)
        for node in self.tree.by_id.values():
            self.router.added(node)
        self.fresh = counters is None
        self._last_id: int = counters[0] if counters else 0
        # Rises with each change that gateways hear of.
        self.revision: int = counters[1] if counters else 0
        self.flags = Flags(self)
        self._puts: list[tuple[Node, Node | None]] = []

    # Putting.

    def put(self, record: Record) -> Declared:
        """Checks a record, and creates or replaces it."""
        if isinstance(record, records.Claim):
            self._evict_holder(record)
        with self._all_or_nothing():
            return self._put_checked(record)

    def write(self, record: Record) -> int:
        """Puts a record of the store's own making, unchecked, and returns its id."""
        with self._all_or_nothing():
            return self._put(record).id

    def rewrite(self, node: Node) -> None:
        """Changes only a node's conditions, which concern nobody else."""
        self.tree.put(node)
        self._disk.put_node(node)

    def import_all(self, command: Import) -> None:
        with self._all_or_nothing():
            for record in command.records:
                try:
                    self._put_checked(record)
                except Refused as error:
                    kind, *names = record.path
                    where = f"{'queue' if kind == 'topic' else kind} {' '.join(map(repr, names))}"
                    raise Refused(error.code, f"{where}: {error.text}") from None
            for named in command.bindings:
                kind = "exchange" if named.to_exchange else "topic"
                source = self._existing("exchange", named.vhost, named.source)
                destination = self._existing(kind, named.vhost, named.destination)
                self._put_checked(Binding(source, destination, named.key, named.arguments))

    def amend(self, command: Amend) -> None:
        topic = self.tree.get(Topic, command.topic)
        if topic is None:
            raise Refused(Code.NOT_FOUND, "the queue was deleted")
        changes = {"policy": command.policy, "fence": command.fence, "arguments": command.arguments}
        changed = replace(topic, **{key: new for key, new in changes.items() if new is not None})
        self.write(validated(changed, self.tree, amended=True))

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            while self._puts:
                node, old = self._puts.pop()
                if old is None:
                    self.tree.discard(node)
                else:
                    self.tree.put(old)
            raise
        puts, self._puts = [node for node, _ in self._puts], []
        for node in puts:
            self._disk.put_node(node)
            self.router.added(node)
        if puts:
            self._announce(puts, [])

    def _put_checked(self, record: Record) -> Declared:
        record = validated(record, self.tree)
        node = self.tree.by_path.get(record.path)
        if node is None:
            node = self._put(record)
            if isinstance(record, records.Vhost):
                for name, kind in BUILT_IN_EXCHANGES.items():
                    self._put(Exchange(record.name, name, kind))
            return Declared(node.id, True)
        if isinstance(record, Topic | Exchange) and isinstance(node.record, Topic | Exchange):
            check_equivalent(record, node.record)
        elif isinstance(record, records.Will) or record != node.record:
            self._put(record)
        return Declared(node.id, False)

    def _put(self, record: Record) -> Node:
        needs, uses, while_used = self._conditions(record)
        node_id = self.tree.id_at(*record.path)
        if not node_id:
            node_id = self._last_id = self._last_id + 1
        node = Node(node_id, record, needs, uses, while_used)
        self._puts.append((node, self.tree.put(node)))
        return node

    def _conditions(self, record: Record) -> tuple[tuple[int, ...], int, bool]:
        """The keep_while table: what a record needs, what it uses, and whether it needs users."""
        tree = self.tree
        match record:
            case Topic():
                return self._home(record, record.owner), 0, record.auto_delete
            case Binding():
                ends = (record.source, record.destination)
                if not tree.get(Exchange, record.source) or record.destination not in tree.by_id:
                    raise Refused(Code.NOT_FOUND, "the binding's source or destination was deleted")
                tied = self.flags.has_begun(KEEP_WHILE_BINDINGS)
                return (ends, record.source, False) if tied else ((), 0, False)
            case records.Consumer():
                return (record.topic, self._connection(record.connection)), record.topic, False
            case Exchange():
                tied = self.flags.has_begun(KEEP_WHILE_BINDINGS)
                return self._home(record, None), 0, record.auto_delete and tied
            case records.Connection():
                return (tree.id_at("gateway", record.gateway),), 0, False
            case records.Claim():
                return (self._vhost(record.vhost), self._connection(record.connection)), 0, False
            case records.Membership():
                return (record.member, record.group), record.group, False
            case records.Will():
                # It does not make its connection's node: one that was taken over must not return.
                owner = (tree.id_at(*record.connection.path),) if record.connection else ()
                return (record.session, *owner), 0, False
            case records.Permission() | records.TopicPermission():
                user = tree.id_at("user", record.user)
                if not user:
                    raise Refused(Code.NOT_FOUND, f"no user '{record.user}'")
                return (user, self._vhost(record.vhost)), 0, False
            case records.Policy() | records.Parameter() if record.vhost:
                return (self._vhost(record.vhost),), 0, False
        return (), 0, False

    def _home(self, record: Topic | Exchange, owner: records.Connection | None) -> tuple[int, ...]:
        vhost = self._vhost(record.vhost)
        if owner is not None:
            return vhost, self._connection(owner)
        return (vhost,) if record.durable else (vhost, self.tree.id_at("boot"))

    def _vhost(self, name: str) -> int:
        if vhost := self.tree.id_at("vhost", name):
            return vhost
        raise Refused(Code.NOT_FOUND, f"no vhost '{name}'")

    def _existing(self, kind: str, vhost: str, name: str) -> int:
        if node_id := self.tree.id_at(kind, vhost, name):
            return node_id
        raise not_found("queue" if kind == "topic" else kind, name, vhost)

    def _connection(self, connection: records.Connection) -> int:
        """A connection gets its node with the first thing that it owns."""
        return self.tree.id_at(*connection.path) or self._put(connection).id

    def _evict_holder(self, claim: records.Claim) -> None:
        held = self.tree.at(records.Claim, *claim.path)
        if held is not None and held.connection != claim.connection:
            self.delete(self.tree.id_at(*held.connection.path), TAKEN_OVER, taken_over=True)

    # Deleting.

    def doomed(self, node_id: int, why: str) -> Doomed:
        doomed = self.tree.doomed(node_id, why)
        if not self.flags.is_enabled(KEEP_WHILE_BINDINGS):
            binding_transaction.add_bindings(doomed, self.tree, self.router)
        return doomed

    def delete(self, node_id: int, why: str, taken_over: bool = False) -> list[Removal]:
        """The only way out of the tree. The node itself is the first of the removals."""
        removals = self.tree.removals(self.doomed(node_id, why))
        if taken_over:
            removals[0] = Removal(removals[0].node, why, True)
        for removal in removals:
            self.tree.discard(removal.node)
            self.router.removed(removal.node)
            self._disk.delete_node(removal.node.id)
        self._announce([], removals)
        return removals

    # Announcing.

    def _announce(self, puts: list[Node], removals: list[Removal]) -> None:
        put = [node for node in puts if node.record.replicated]
        removed = [(each.node.id, each.why) for each in removals if each.node.record.replicated]
        delta = None
        if put or removed:
            self.revision += 1
            taken_over = [each.node.id for each in removals if each.taken_over]
            delta = Delta(self.revision, removed, put, taken_over=taken_over)
            if self._share.term:
                self._disk.put(STORE_OWNER, _change_key(self.revision), delta)
                self._disk.delete(STORE_OWNER, _change_key(max(self.revision - _CHANGES_KEPT, 0)))
        self._disk.put_counters(self._last_id, self.revision)
        self._changed(puts, removals, delta)

    def _changed(self, puts: list[Node], removals: list[Removal], delta: Delta | None) -> None:
        kinds = {type(node.record) for node in puts} | {type(each.node.record) for each in removals}
        if records.Policy in kinds or records.Parameter in kinds:
            self.policies.refresh()
        self._on_change(puts, removals, delta)

    def catch_up(self) -> None:
        """A store that does not own the tree follows the changes that its owner has committed."""
        while not self._share.has_tree:
            rows = self._disk.page(STORE_OWNER, Key.CHANGE, Delta, 1000, _change_key(self.revision))
            if not rows:
                return
            for _, delta in rows:
                if delta.revision != self.revision + 1:
                    raise OutcomeUnknown("this store has fallen too far behind the tree")
                self._follow(delta)

    def _follow(self, delta: Delta) -> None:
        self.revision = delta.revision
        removals = [
            Removal(self.tree.by_id[node_id], why, node_id in delta.taken_over)
            for node_id, why in delta.removed
        ]
        for removal in removals:
            self.tree.discard(removal.node)
            self.router.removed(removal.node)
        for node in delta.put:
            if old := self.tree.by_id.get(node.id):
                self.tree.discard(old)
            self.tree.add(node)
            self.router.added(node)
        self._changed(delta.put, removals, None)


def _change_key(revision: int) -> bytes:
    return Key.CHANGE + revision.to_bytes(8, "big")
