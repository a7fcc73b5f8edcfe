"""How arguments, policies and defaults combine."""

import contextlib
import random

import pytest

from keepwhile.actors.link import commands
from keepwhile.actors.model import policy
from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.records import Parameter, Policy, Topic, Vhost
from keepwhile.actors.model.vocabulary import Code, Refused
from tests.store.rig import Rig

DAY_MS = 86_400_000
EDGES = [
    *(None, True, False, -1, 0, 1, 255, policy.TTL_MS_MAX, 1 << 62, (1 << 63) - 1, 1.0),
    *("", "x", "0s", "7D", "7D\n", "999999999Y", "reject-publish", "evict", [], ["green"], {}),
]


def applied(kind="stream", configured=None, defaults=None, pattern=None, arguments=None, own=None):
    rig = Rig(default_policy=configured or {})
    rig.gateway.put(Parameter("", "policy", "defaults", defaults or {}))
    rig.gateway.put(Policy("/", "p", "", pattern or {}))
    arguments = {f"x-{key}": value for key, value in (arguments or {}).items()}
    topic = rig.gateway.put(Topic("/", "q", kind, arguments=arguments, policy=own or {}))
    return rig.gateway.stats(topic).policy


def valid(key, value):
    with contextlib.suppress(Refused):
        policy.check_definition({key: value})
        return True
    return False


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_accepted_merges_in_any_combination_and_the_store_starts_again(seed):
    chance = random.Random(seed)
    pairs = [(key, value) for key in sorted(policy.TOPIC_KEYS) for value in EDGES]
    accepted = [pair for pair in pairs if valid(*pair)]

    def layer():
        return dict(chance.sample(accepted, chance.choice((0, 3, 12))))

    rig, declared = Rig(default_policy=layer()), 0
    for number in range(60):
        arguments = layer() | dict(chance.sample(pairs, chance.randrange(2)))
        arguments |= chance.choice(({}, {"max-priority": 3}))
        arguments = {f"x-{key}": value for key, value in arguments.items()}
        kind = chance.choice(("classic", "quorum", "stream", "log"))
        rig.gateway.put(Parameter("", "policy", "defaults", layer()))
        rig.gateway.put(Policy("/", "p", "", layer()))
        try:
            rig.gateway.put(Topic("/", f"q{number}", kind, arguments=arguments, policy=layer()))
            declared += 1
        except Refused as refused:
            assert refused.code is Code.INVALID
    rig.crash()
    assert len(rig.store.topics.by_id) == declared > 10


@pytest.mark.parametrize("source", ["configured", "defaults", "pattern", "arguments", "own"])
def test_the_longest_max_age_is_clamped(source):
    assert applied(**{source: {"max-age": "999999999Y"}}).retention_ms == 1 << 62


def test_a_max_age_that_is_no_interval_is_refused():
    assert not valid("max-age", "7D\n")


@pytest.mark.parametrize(
    ("weaker", "stronger"),
    [
        ("configured", "defaults"),
        ("defaults", "pattern"),
        ("pattern", "arguments"),
        ("arguments", "own"),
    ],
)
def test_the_stronger_source_wins_under_either_name(weaker, stronger):
    plain = {"retention-ms": 5, "retention-bytes": 6}
    aliases = {"max-age": "1D", "max-length-bytes": 7}
    found = applied(**{weaker: plain, stronger: aliases})
    assert (found.retention_ms, found.retention_bytes, found.max_length_bytes) == (DAY_MS, 7, None)
    found = applied(**{weaker: aliases, stronger: plain})
    assert (found.retention_ms, found.retention_bytes, found.max_age) == (5, 6, None)


@pytest.mark.parametrize("source", ["defaults", "pattern"])
def test_a_policy_for_many_queues_neither_deletes_nor_dead_letters_a_stream(source):
    keys = {"expires": 1000, "dead-letter-exchange": "x", "delivery-limit": 1}
    assert applied(**{source: keys}) == applied()
    assert applied("classic", **{source: keys}).expires == 1000
    assert applied(**{source: keys}, arguments={"expires": 5000}).expires == 5000


@pytest.mark.parametrize("source", ["arguments", "own"])
@pytest.mark.parametrize(
    ("kind", "key"), [("stream", "message-ttl"), ("quorum", "compaction-threshold-bytes")]
)
def test_what_a_topic_asks_for_and_cannot_have_is_refused(source, kind, key):
    with pytest.raises(Refused, match=key):
        applied(kind, **{source: {key: 10}})


def test_a_queue_keeps_its_type_when_its_vhost_gets_another_default():
    rig = Rig()
    topic = rig.gateway.declare()
    rig.gateway.put(Vhost("/", default_queue_type="stream"))
    rig.gateway.ask(commands.Amend(topic, policy={"message-ttl": 5}))
    assert rig.gateway.stats(topic).policy.message_ttl == 5


def test_a_compaction_threshold_keeps_nothing_in_a_queue_that_cannot_be_compacted():
    rig = Rig(default_policy={"compaction-threshold-bytes": 1})
    topic = rig.gateway.declare(kind="quorum")
    rig.gateway.publish(topic, [b"a", b"b"])
    rig.gateway.ask(commands.Skip(topic, "default"))
    assert rig.gateway.stats(topic).stored == 0


def test_a_producer_is_forgotten_on_time_without_the_job(rig, gateway):
    topic = gateway.declare(producer_expiry_ms=2000)
    facts = [Facts(producer="p", sequence=1)]
    assert gateway.publish(topic, [b"m"], facts) is None
    assert gateway.publish(topic, [b"m"], facts)[0].verdict is commands.Verdict.DUPLICATE
    rig.advance(2000)
    assert gateway.publish(topic, [b"m"], facts) is None
