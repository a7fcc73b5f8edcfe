"""The keep_while table: what keeps each kind of record alive."""

# Compiled by mypyc.

from typing import Final

from keepwhile.actors.model import limits, mqtt_rules, records
from keepwhile.actors.model.flags import KEEP_WHILE_BINDINGS
from keepwhile.actors.model.records import Binding, Exchange, Record, Topic
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.store.tree.tree import Tree


class KeepWhile:
    """A node is kept while all of these `exist` and, if `used`, while another node uses it."""

    def __init__(
        self, exist: tuple[int, ...] = (), used: bool = False, counts_as_user_of: int = 0
    ) -> None:
        self.exist = exist
        self.used = used
        self.counts_as_user_of = counts_as_user_of


_UNCONDITIONALLY: Final = KeepWhile()


def keep_while(record: Record, tree: Tree) -> KeepWhile:
    match record:
        case Topic():
            return KeepWhile(exist=_home(record, record.owner, tree), used=record.auto_delete)
        case Exchange():
            used = record.auto_delete and tree.has_begun(KEEP_WHILE_BINDINGS)
            return KeepWhile(exist=_home(record, None, tree), used=used)
        case Binding():
            if not tree.get(Exchange, record.source) or record.destination not in tree.by_id:
                raise Refused(Code.NOT_FOUND, "the binding's source or destination was deleted")
            if tree.has_begun(KEEP_WHILE_BINDINGS):
                ends = (record.source, record.destination)
                return KeepWhile(exist=ends, counts_as_user_of=record.source)
        case records.Consumer():
            connection = tree.id_at(*record.connection.path)
            return KeepWhile(exist=(record.topic, connection), counts_as_user_of=record.topic)
        case records.Connection():
            return KeepWhile(exist=(tree.id_at("gateway", record.gateway),))
        case records.Claim():
            return KeepWhile(
                exist=(_vhost(record.vhost, tree), tree.id_at(*record.connection.path))
            )
        case records.Membership():
            return KeepWhile(exist=(record.member, record.group), counts_as_user_of=record.group)
        case records.Will():
            owner = (tree.id_at(*record.connection.path),) if record.connection else ()
            return KeepWhile(exist=(record.session, *owner))
        case records.Permission() | records.TopicPermission():
            return KeepWhile(exist=(_user(record.user, tree), _vhost(record.vhost, tree)))
        case records.Parameter() if record.component == mqtt_rules.COMPONENT:
            name = mqtt_rules.user_of(record.name)
            holder = () if name is None else (_user(name, tree),)
            return KeepWhile(exist=(*holder, _vhost(record.vhost, tree)))
        case records.Parameter() if record.component == limits.OF_USER:
            return KeepWhile(exist=(tree.id_at("user", limits.user_of(record)),))
        case records.Policy() | records.Parameter() if record.vhost:
            return KeepWhile(exist=(_vhost(record.vhost, tree),))
    return _UNCONDITIONALLY


def owner_of(record: Record) -> records.Connection | None:
    """The connection that gets its node with this record, if it has none yet.

    A will makes none, since a connection that was taken over must not return.
    """
    if isinstance(record, Topic):
        return record.owner
    return record.connection if isinstance(record, (records.Consumer, records.Claim)) else None


def _home(
    record: Topic | Exchange, owner: records.Connection | None, tree: Tree
) -> tuple[int, ...]:
    vhost = _vhost(record.vhost, tree)
    if owner is not None:
        return vhost, tree.id_at(*owner.path)
    return (vhost,) if record.durable else (vhost, tree.id_at("boot"))


def _user(name: str, tree: Tree) -> int:
    if user := tree.id_at("user", name):
        return user
    raise Refused(Code.NOT_FOUND, f"no user '{name}'")


def _vhost(name: str, tree: Tree) -> int:
    if vhost := tree.id_at("vhost", name):
        return vhost
    raise Refused(Code.NOT_FOUND, f"no vhost '{name}'")
