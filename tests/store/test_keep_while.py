"""Each row of the keep_while table, and the shapes that have broken other brokers."""

from itertools import pairwise

import pytest

from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import Delete, NamedBinding, Put
from keepwhile.actors.model.records import (
    Binding,
    Consumer,
    Exchange,
    Permission,
    Topic,
    User,
    Vhost,
)
from keepwhile.actors.model.vocabulary import Code, Refused, TopicState
from tests.store.rig import Rig, bodies_of, check_tree, messages


@pytest.fixture(params=[None, ()], ids=["flag on", "flag off"])
def rig(request):
    made = Rig(feature_flags=request.param)
    yield made
    check_tree(made.store)


def removed_by(rig, target):
    removals = rig.gateway.ask(Delete(target, "told to", listed=True)).removals
    return {each.node.id: each.why for each in removals}


def fleeting(rig, name):
    return rig.gateway.put(Exchange("/", name, auto_delete=True))


@pytest.mark.parametrize("end", ["source", "queue", "exchange"])
def test_a_binding_goes_with_either_end_and_is_listed(rig, end):
    put = rig.gateway.put
    source = put(Exchange("/", "source"))
    destination = put(Exchange("/", "x") if end == "exchange" else Topic("/", "q"))
    binding = put(Binding(source, destination))
    target = source if end == "source" else destination
    why = "its queue was deleted" if end == "queue" else "its exchange was deleted"
    assert removed_by(rig, target) == {target: "told to", binding: why}


def test_an_auto_delete_exchange_goes_with_its_last_binding(rig):
    exchange, queue = fleeting(rig, "x"), rig.gateway.declare()
    one, other = (rig.gateway.put(Binding(exchange, queue, key)) for key in "ab")
    assert removed_by(rig, one) == {one: "told to"}
    assert removed_by(rig, other) == {other: "told to", exchange: "its last binding went"}


def test_a_never_bound_auto_delete_exchange_stays(rig):
    exchange, source = fleeting(rig, "x"), rig.gateway.put(Exchange("/", "source"))
    rig.gateway.put(Binding(source, exchange))
    assert removed_by(rig, Binding(exchange, source).path) == {}
    assert exchange not in removed_by(rig, source)
    rig.restart()
    assert exchange in rig.tree.by_id


def test_an_auto_delete_queue_goes_with_its_last_consumer(rig):
    gateway = rig.gateway
    queue = gateway.put(Topic("/", "q", auto_delete=True))
    rig.crash()
    one, other = (gateway.put(Consumer(gateway.connection(n), n, queue)) for n in (1, 2))
    assert removed_by(rig, one) == {one: "told to"}
    assert removed_by(rig, gateway.connection(2).path).items() >= {
        (other, "its connection closed"),
        (queue, "its last consumer left"),
    }


def test_a_permission_goes_with_its_user_or_its_vhost(rig):
    put = rig.gateway.put
    for kind in ("user", "vhost"):
        put(Vhost("n"))
        put(User("n", "", "rabbit_password_hashing_sha256"))
        permission = put(Permission("n", "n", "", "", ""))
        assert removed_by(rig, (kind, "n"))[permission] == f"its {kind} was deleted"


def test_a_lost_gateway_takes_all_it_owned_after_the_grace_and_gives_deliveries_back(rig):
    doomed, survivor = rig.join("gateway-1"), rig.gateway
    exchange, shared = fleeting(rig, "x"), survivor.declare("shared")
    before = set(rig.tree.by_id)
    for number in range(3):
        own = doomed.put(Topic("/", f"own-{number}", owner=doomed.connection(number)))
        doomed.put(Binding(exchange, own))
    survivor.publish(shared, [b"held"])
    doomed.get(doomed.reader(shared), 1)
    rig.drop(doomed)
    rig.advance(2900)
    assert exchange in rig.tree.by_id
    revision = rig.store.metadata.revision
    rig.advance(200)
    assert rig.store.metadata.revision == revision + 1
    assert set(rig.tree.by_id) < before
    assert exchange not in rig.tree.by_id
    (delivery,) = survivor.get(survivor.reader(shared), 1)
    assert (bodies_of([delivery]), delivery.redelivered) == ([b"held"], True)
    assert doomed.attach().reset.final


def test_a_gateway_that_returns_within_the_grace_keeps_all(rig):
    own = rig.gateway.put(Topic("/", "own", owner=rig.gateway.connection()))
    rig.crash(reattach=False)
    rig.advance(2900)
    rig.reattach()
    rig.advance(10_000)
    assert own in rig.tree.by_id


def test_a_bind_waits_for_the_lease_of_a_lost_gateway_however_short_the_grace():
    rig = Rig(gateway_grace_seconds=0.1)
    exchange, queue = fleeting(rig, "x"), rig.gateway.declare()
    rig.drop(rig.join("gateway-1"))
    rig.advance(200)
    bind = rig.gateway.send(commands.Put(Binding(exchange, queue)))
    rig.gateway.flush()
    rig.advance(1700)
    assert bind not in rig.gateway.answers
    rig.advance(300)
    assert bind in rig.gateway.answers


def test_a_replacement_evicts_at_once(rig):
    own = rig.gateway.put(Topic("/", "own", owner=rig.gateway.connection()))
    rig.join("gateway-0")
    assert own not in rig.tree.by_id


def test_what_is_not_durable_outlives_a_store_crash_but_not_a_restart(rig):
    put = rig.gateway.put
    brief = {put(Topic("/", "brief", durable=False)), put(Exchange("/", "brief", durable=False))}
    lasting = {put(Topic("/", "lasting")), put(Exchange("/", "lasting"))}
    rig.crash()
    assert brief <= rig.tree.by_id.keys()
    rig.restart()
    assert (brief | lasting) & rig.tree.by_id.keys() == lasting


def test_a_connection_that_owns_nothing_costs_no_write(rig):
    commits = rig.store.commits
    assert removed_by(rig, rig.gateway.connection().path) == {}
    assert rig.store.commits == commits


def test_a_chain_of_ten_thousand_auto_delete_exchanges_goes_with_its_queue(rig):
    names = [f"x{number}" for number in range(10_000)]
    queue, before = rig.gateway.declare(), len(rig.tree.by_id)
    chain = [NamedBinding("/", *ends, True, "", {}) for ends in pairwise(names)]
    chain.append(NamedBinding("/", names[-1], "q", False, "", {}))
    rig.gateway.ask(
        commands.Import([Exchange("/", name, auto_delete=True) for name in names], chain)
    )
    assert rig.gateway.ask(Delete(queue)).count == 20_001
    assert len(rig.tree.by_id) == before - 1


def test_a_cycle_keeps_itself_alive_until_it_is_cut(rig):
    a, b, queue = fleeting(rig, "a"), fleeting(rig, "b"), rig.gateway.declare()
    there, back, out = (rig.gateway.put(Binding(*ends)) for ends in ((a, b), (b, a), (b, queue)))
    assert removed_by(rig, queue).keys() == {queue, out}
    assert removed_by(rig, there).keys() == {there, a, back, b}


def test_a_put_whose_condition_is_false_writes_nothing(rig):
    gateway = rig.gateway
    exchange, gone = fleeting(rig, "x"), gateway.declare()
    gateway.ask(Delete(gone))
    before = rig.storage.dump()
    for command in (
        Put(Binding(exchange, gone)),
        Put(Binding(gone, exchange)),
        Put(Consumer(gateway.connection(), 1, gone)),
        Put(Topic("nowhere", "q", owner=gateway.connection())),
        Put(Permission("nobody", "/", "", "", "")),
        commands.Import([Vhost("new"), Topic("new", "q"), Binding(exchange, gone)]),
    ):
        with pytest.raises(Refused) as refusal:
            gateway.ask(command)
        assert refusal.value.code is Code.NOT_FOUND
        assert rig.storage.dump() == before


def test_a_late_delete_spares_the_successor(rig):
    first = rig.gateway.declare()
    rig.gateway.ask(Delete(first))
    rig.crash()
    second = rig.gateway.declare()
    assert removed_by(rig, first) == {}
    assert second in rig.tree.by_id


def test_a_hash_ring_forgets_a_deleted_destination_exchange(rig):
    put, route = rig.gateway.put, rig.store.metadata.router.route
    ring, inner = put(Exchange("/", "ring", "x-consistent-hash")), put(Exchange("/", "inner"))
    queue = rig.gateway.declare()
    put(Binding(ring, inner, "1"))
    put(Binding(ring, queue, "1"))
    keyed = [messages([b""], key=str(number)) for number in range(50)]
    assert {route(ring, each.routes[0], each.facts_at(0), dict) for each in keyed} == {(), (queue,)}
    rig.gateway.ask(Delete(inner))
    assert {route(ring, each.routes[0], each.facts_at(0), dict) for each in keyed} == {(queue,)}


def test_messages_are_reclaimed_in_bounded_steps_that_resume_after_a_crash():
    rig = Rig()
    gateway = rig.gateway
    queue = gateway.declare(kind="quorum")
    # Runs that differ in persistence share no row.
    runs = [messages([b"m"], persistent=number % 2 == 0) for number in range(6500)]
    gateway.ask(commands.Publish([(queue,)] * len(runs), runs))
    gateway.ask(commands.Unload(queue))
    assert len(rig.storage.rows("entries")) == 6500
    assert gateway.ask(Delete(queue)).messages == 6500
    with pytest.raises(Refused) as refusal:
        gateway.stats(queue)
    assert refusal.value.state is TopicState.DELETING
    assert rig.storage.rows("entries")
    rig.crash()
    assert gateway.stats(gateway.declare()).stored == 0
    rig.advance(0)
    assert not rig.storage.rows("entries")
    assert queue not in rig.storage.owners()
