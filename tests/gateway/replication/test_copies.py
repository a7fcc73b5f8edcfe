"""How held deliveries are cut into requests."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from keepwhile.actors.model.messages import Facts, Messages
from keepwhile.actors.model.policy import TopicPolicy
from keepwhile.actors.model.vocabulary import LANE_SHIFT, Encoding
from keepwhile.gateway.core.batch import RUN_BYTES_MAX, RUN_MESSAGES_MAX
from keepwhile.gateway.core.delivery import Delivery
from keepwhile.gateway.replication import copies

SOURCE = copies.Source("blue", "0123456789abcdef", TopicPolicy(), is_stream=False)
NOW_MS = 1000
FACTS = [None, Facts(origin="green"), Facts(ttl_ms=10), Facts(ttl_ms=5000), Facts(key="k" * 250)]
RUNS = st.tuples(
    st.integers(0, 1),  # The lane.
    st.integers(0, 1),  # The gap before it.
    st.sampled_from([Encoding.MQTT, Encoding.NATIVE]),
    st.booleans(),
    st.lists(
        st.tuples(st.sampled_from([0, 400_000]), st.sampled_from(FACTS)), min_size=1, max_size=4
    )
    | st.sampled_from(FACTS).map(lambda facts: [(1, facts)] * 2100),
)


@settings(max_examples=15)
@given(st.lists(RUNS, max_size=6), st.randoms())
def test_each_live_local_message_is_sent_once_in_order_however_requests_are_refused(runs, random):
    held, ends, expected, positions = deque(), [0, 1 << LANE_SHIFT], [], []
    for lane, gap, encoding, persistent, items in runs:
        first, count = ends[lane] + gap, len(items)
        ends[lane] = first + count
        columns = ([b"\0\0"] * count, [b""] * count, [bytes(size) for size, _ in items])
        messages = Messages(encoding, persistent, *columns, [facts for _, facts in items])
        held.append(Delivery(first, messages, 0, False, 0, False))
        positions += range(first, first + count)
        expected += [
            (f"blue/{SOURCE.identity}/{lane}", at - (lane << LANE_SHIFT), encoding, persistent)
            for at, (_, facts) in enumerate(items, first)
            if facts not in FACTS[1:3]
        ]
    stored, acknowledged = [], []
    while held:
        request = copies.next_request(held, SOURCE, NOW_MS)
        sent, end = request.messages, request.end
        if len(sent) > 1:  # The other side does not cut it up.
            assert len(sent) <= RUN_MESSAGES_MAX
            assert sent.weight() <= RUN_BYTES_MAX
            if random.random() < 0.3:
                refused = random.randrange(1, len(sent))
                sent, end = sent.slice(0, refused), request.positions[refused]
        assert {each.ttl_ms for each in sent.facts} <= {None, 4000}
        stored += [(f.producer, f.sequence, sent.encoding, sent.persistent) for f in sent.facts]
        acknowledged += range(request.first, end)
        assert sum(map(len, copies.take(held, request.first, end))) == end - request.first
    assert (stored, acknowledged) == (expected, positions)
