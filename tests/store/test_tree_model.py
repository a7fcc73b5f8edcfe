"""Random commands against a naive model of the keep_while table, flag on, off and midway."""

from unittest import mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from keepwhile.actors.link import commands
from keepwhile.actors.model import records
from keepwhile.actors.model.flags import KEEP_WHILE_BINDINGS
from keepwhile.actors.model.vocabulary import Refused
from keepwhile.store.tree import flags
from tests.store.rig import Rig, check_tree


class Model:
    """Looks at every node again until nothing changes."""

    def __init__(self):
        self.needs = {("vhost",): [], ("gateway",): [], ("boot",): []}
        self.auto_delete = set()
        self.armed = set()

    def put(self, name, needs, auto_delete=False):
        if name not in self.needs:
            self.needs[name] = needs
            if auto_delete:
                self.auto_delete.add(name)
        self.armed |= self._used() & self.auto_delete

    def _used(self):
        return {name[1] for name in self.needs if name[0] in ("binding", "consumer", "membership")}

    def delete(self, name):
        before, going = set(self.needs), {name} & set(self.needs)
        while going:
            for each in going:
                del self.needs[each]
            self.auto_delete -= going
            self.armed -= going
            going = self.armed - self._used()
            going |= {each for each, needs in self.needs.items() if set(needs) - set(self.needs)}
        return before - set(self.needs)


class Pair:
    """Does each step to both, with names for nodes that do not depend on their ids."""

    def __init__(self, mode):
        self.rig = Rig(feature_flags=None if mode == "on" else ())
        self.model = Model()
        self.names = {}
        self._renew()

    def _renew(self):
        self.names[self.rig.tree.id_at("boot")] = ("boot",)
        self.names[self.rig.tree.id_at("gateway", self.rig.gateway.incarnation)] = ("gateway",)
        self.names[self.rig.gateway.put(records.Vhost("v"))] = ("vhost",)
        for name in (("boot",), ("gateway",), ("vhost",)):
            self.model.put(name, [])

    def present(self):
        return {name: at for at, name in self.names.items() if at in self.rig.tree.by_id}

    def pick(self, kinds, choice):
        found = sorted((name for name in self.model.needs if name[0] in kinds), key=repr)
        return found[choice % len(found)] if found else None

    def put(self, name, record, needs, auto_delete=False, connection=None):
        try:
            self.names[self.rig.gateway.put(record)] = name
        except Refused:
            assert name in self.model.needs  # Declared otherwise before.
            return
        if connection is not None and name not in self.model.needs:
            owner = ("connection", connection)
            self.names[self.rig.tree.id_at(*self.rig.gateway.connection(connection).path)] = owner
            self.model.put(owner, [("gateway",)])
            needs = [*needs, owner]
        self.model.put(name, needs, auto_delete)

    def exchange(self, number, durable, auto_delete):
        record = records.Exchange("v", f"x{number}", "topic", durable, auto_delete)
        needs = [("vhost",)] + [("boot",)] * (not durable)
        self.put(("exchange", number), record, needs, auto_delete)

    def queue(self, number, durable, auto_delete, connection):
        owner = None if connection is None else self.rig.gateway.connection(connection)
        record = records.Topic("v", f"q{number}", "classic", durable, auto_delete, owner)
        needs = [("vhost",)] + [("boot",)] * (not durable)
        self.put(("queue", number), record, needs, auto_delete, connection)

    def bind(self, one, other, key):
        ends = [self.pick(["exchange"], one), self.pick(["exchange", "queue"], other)]
        if all(ends):
            self.put(
                ("binding", *ends, key), records.Binding(*map(self.present().get, ends), key), ends
            )

    def consume(self, choice, connection):
        if queue := self.pick(["queue"], choice):
            number = next(self.rig.numbers)
            owner = self.rig.gateway.connection(connection)
            record = records.Consumer(owner, number, self.present()[queue])
            self.put(("consumer", queue, number), record, [queue], connection=connection)

    def join(self, one, other):
        if group := self.pick(["queue"], one):
            ends = [self.pick(["queue"], other), group]
            record = records.Membership(*map(self.present().get, ends))
            self.put(("membership", group, ends[0]), record, ends)

    def permit(self):
        self.put(("user",), records.User("u", "", "rabbit_password_hashing_sha256"), [])
        self.put(("permission",), records.Permission("u", "v", "", "", ""), [("user",), ("vhost",)])

    def delete(self, kind, choice):
        if name := self.pick([kind], choice):
            target = self.present()[name]
            foreseen = self.rig.gateway.ask(commands.Delete(target, dry_run=True)).removals
            removals = self.rig.gateway.ask(commands.Delete(target, listed=True)).removals
            assert {each.node.id for each in removals} == {each.node.id for each in foreseen}
            listed = [self.names[each.node.id] for each in removals if each.node.id in self.names]
            assert sorted(listed, key=repr) == sorted(self.model.delete(name), key=repr)
            self._renew()

    def crash(self):
        self.rig.crash()

    def replace_gateway(self):
        self.rig.drop(self.rig.gateway)
        self.rig.gateway = self.rig.join("gateway-0")
        self.model.delete(("gateway",))
        self._renew()

    def restart(self):
        self.rig.restart()
        self.model.delete(("gateway",))
        self.model.delete(("boot",))
        self._renew()

    def enable_and_crash(self):
        self.rig.gateway.send(commands.EnableFlag(KEEP_WHILE_BINDINGS))
        self.rig.gateway.flush()
        self.rig.crash()


def step(name, *arguments):
    return st.tuples(st.just(name), *arguments)


few, choice, flag = st.integers(0, 4), st.integers(0, 30), st.booleans()
exchange = step("exchange", few, flag, st.sampled_from([True, True, False]))
queue = step("queue", few, flag, flag, st.none() | st.integers(1, 2))
bind = step("bind", choice, choice, st.sampled_from("ab"))
KINDS = ["binding", "queue", "exchange", "consumer", "connection", "membership", "user", "vhost"]
any_step = st.one_of(
    exchange,
    queue,
    bind,
    step("consume", choice, st.integers(1, 2)),
    step("join", choice, choice),
    step("delete", st.sampled_from(KINDS), choice),
    step("delete", st.sampled_from(KINDS[:3]), choice),
    st.sampled_from([("crash",), ("replace_gateway",), ("restart",), ("permit",)]),
)
topology = st.tuples(*[exchange] * 4, *[queue] * 3, *[bind] * 7)


@pytest.mark.parametrize("mode", ["on", "off", "midway"])
@settings(max_examples=15, phases=[Phase.generate])
@given(topology, st.lists(any_step, min_size=20, max_size=30), st.integers(0, 10))
def test_the_tree_follows_the_model(mode, start, steps, enable_at):
    if mode == "midway":
        steps = [*steps[:enable_at], ("enable_and_crash",), *steps[enable_at:]]
    # One node a turn, so that many commands meet a half-migrated tree.
    with mock.patch.object(flags, "_NODES_PER_STEP", 1):
        pair = Pair(mode)
        for name, *arguments in (*start, *steps):
            getattr(pair, name)(*arguments)
            assert pair.present().keys() == pair.model.needs.keys()
            check_tree(pair.rig.store)
        pair.rig.advance(0)
    assert pair.rig.tree.is_enabled(KEEP_WHILE_BINDINGS) == (mode != "off")
