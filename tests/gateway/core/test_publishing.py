"""Many connections' publishes share one command, and still each gets its own answer."""

import asyncio
import random

import pytest

from keepwhile.actors.link.commands import Delete, Publish, Purge, Settle, WriteCells
from keepwhile.actors.model import records
from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.vocabulary import Code, Outcome, Reason, Refused, Rejection
from keepwhile.gateway.core.outcomes import Failed, Rejected, Unroutable
from keepwhile.gateway.core.transaction import Transaction
from tests.gateway.core.rig import Inbox, with_gateway
from tests.store.rig import messages


async def inbox_of(session, queue):
    inbox = Inbox()
    consumer = await session.consume(queue, inbox)
    consumer.start()
    return consumer, inbox


@with_gateway
async def test_two_thousand_connections_that_feed_four_queues_make_four_runs(gateway):
    await gateway.declare("q0", "q1", "q2", "q3")
    sockets = [gateway.connect("login") for _ in range(2000)]
    await gateway.settle()
    for number, socket in enumerate(sockets):
        socket.say(f"publish q{number % 4} {number}")
    await asyncio.sleep(0.3)
    [[publish]] = gateway.sent
    assert [run.bodies for run in publish.runs] == [
        [b"%d" % number for number in range(first, 2000, 4)] for first in range(4)
    ]
    assert all(socket.heard() == [b"ok"] for socket in sockets)


@with_gateway
async def test_each_queue_gets_its_messages_in_order_however_their_targets_overlap(gateway):
    choose, session, queues = random.Random(1), gateway.session(), "abcd"
    await gateway.declare(*queues)
    for queue in queues:
        await session.topology.bind("amq.topic", queue, f"#.{queue}.#")
    inboxes = {queue: (await inbox_of(session, queue))[1] for queue in queues}
    expected, answered = {queue: [] for queue in queues}, []
    publisher = session.publisher(lambda receipt: answered.append(receipt.token))
    for number in range(400):
        run = messages([], persistent=choose.random() < 0.8)
        for _ in range(choose.choice((1, 1, 4))):
            targets = choose.sample(queues, choose.randrange(4))
            body = b"%d" % choose.getrandbits(40) + b"." * choose.choice((0, 0, 0, 5000, 70_000))
            run.routes += messages([body], exchange="amq.topic", key=".".join(targets)).routes
            run.properties.append(b"")
            run.bodies.append(body)
            for queue in targets:
                expected[queue].append(body)
        publisher.publish(run, number)
        if choose.random() < 0.05:
            await asyncio.sleep(0)
    await asyncio.sleep(3)
    assert {queue: inbox.events for queue, inbox in inboxes.items()} == expected
    assert answered == list(range(400))
    assert session.unanswered_bytes == gateway.core.services.pressure.in_flight_bytes == 0


@with_gateway
async def test_a_refusal_within_a_shared_run_reaches_only_its_own_publisher(gateway):
    await gateway.declare("full", **{"x-max-length": 3, "x-overflow": "reject-publish"})
    sent = [gateway.session().publish(messages([b"1", b"2"], key="full")) for _ in range(3)]
    rejected = Rejected([Rejection("full", Reason.MAXLEN)])
    problems = [receipt.problems for receipt in await asyncio.gather(*sent)]
    assert problems == [{}, {1: rejected}, {0: rejected, 1: rejected}]


@with_gateway
async def test_each_message_has_one_outcome(gateway):
    session = gateway.session()
    await gateway.declare("doomed", "kept")
    await session.topology.bind("amq.fanout", "doomed")
    await session.topology.bind("amq.fanout", "kept")
    places = [("", "doomed"), ("amq.fanout", ""), ("missing", ""), ("", "nowhere")]
    run = messages([b"m"] * 4)
    run.routes = [messages([b""], exchange=name, key=key).routes[0] for name, key in places]
    session.ask(Delete(session.topology.queue_id("doomed")))
    problems = (await session.publish(run)).problems
    assert list(problems) == [0, 2, 3]
    assert problems[0] == problems[3] == Unroutable()
    assert isinstance(problems[2], Failed) and problems[2].error.code is Code.NOT_FOUND


@with_gateway
async def test_a_value_that_cannot_be_sent_costs_only_its_own_sender(gateway):
    await gateway.declare("q")
    good, bad, receipts = gateway.session(), gateway.session(), []
    consumer, inbox = await inbox_of(bad, "q")
    publisher = good.publisher(receipts.append)
    publisher.publish(messages([b"before"], key="q"))
    for facts in (Facts(key="\ud800"), Facts(sequence=1 << 70), Facts(priority="high")):
        with pytest.raises(Refused, match="cannot be stored"):
            bad.publisher(None).publish(messages([b"bad"], [facts], key="q"))
    publisher.publish(messages([b"after"], key="q"))
    await gateway.settle()
    assert [receipt.problems for receipt in receipts] == [{}, {}]
    with pytest.raises(Refused, match="cannot be stored"):
        consumer.settle(0, 1, Outcome.REQUEUE, {"note": 1 << 70})
    assert inbox.events == [b"before", b"after"] and consumer.held.count() == 2


@with_gateway
async def test_another_command_keeps_its_place_among_the_publishes(gateway):
    await gateway.declare("q")
    session = gateway.session()
    publisher = session.publisher(None)
    publisher.publish(messages([b"before"], key="q"))
    purged = session.ask(Purge(session.topology.queue_id("q")))
    publisher.publish(messages([b"after"], key="q"))
    assert await purged == 1
    _, inbox = await inbox_of(session, "q")
    await gateway.settle()
    assert inbox.events == [b"after"]


@with_gateway
async def test_all_settlements_a_transaction_and_its_cells_leave_in_one_frame(gateway):
    await gateway.declare("a", "b")
    one, other = gateway.session(), gateway.session()
    for queue in "ab":
        await one.publish(messages([b"m"] * 3, key=queue))
    first, second = (await inbox_of(one, "a"))[0], (await inbox_of(other, "b"))[0]
    await gateway.settle()
    for position in range(3):
        second.settle(position, position + 1)
    transaction = Transaction(one)
    transaction.publish(messages([b"x" * 600_000] * 2, key="nowhere"))
    transaction.publish(messages([b"result"], key="b"))
    transaction.settle([(first, 0, 1)], Outcome.ACK)
    await transaction.commit()
    settlements = [each for each in gateway.sent[0] if isinstance(each, Settle)]
    assert [each.bounds for settle in settlements for each in settle.settlements] == [
        [0, 3],
        [0, 1],
    ]
    assert any(isinstance(each, Publish) for each in gateway.sent[0])

    await gateway.settle()
    one.publisher(None).publish(messages([b"m"], key="a"))
    cell = records.CellWrite(one.vhost_id, b"key", b"value")
    await one.write_cells([cell], if_accepted=True)
    assert [type(each) for each in gateway.sent[0]] == [Publish, WriteCells]


@with_gateway
async def test_a_withdrawn_right_holds_at_once_for_a_cached_route(gateway):
    await gateway.declare("q")
    session = gateway.session()
    await session.topology.bind("amq.topic", "q", "#")

    async def allowed(key):
        receipt = await session.publish(messages([b"m"], exchange="amq.topic", key=key))
        return not receipt.problems

    assert await allowed("mine") and await allowed("theirs")
    await gateway.put(records.TopicPermission("guest", "/", "amq.topic", "^mine$", ".*"))
    for _ in range(2):
        assert await allowed("mine") and not await allowed("theirs")
    await gateway.put(records.Permission("guest", "/", ".*", "", ".*"))
    assert not await allowed("mine")
