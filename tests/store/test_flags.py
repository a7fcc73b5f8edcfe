"""Feature flags, with some made up for the purpose beside the real one."""

from unittest import mock

import pytest

from keepwhile.actors.host.settings import StartupError
from keepwhile.actors.link.commands import Delete, EnableFlag, Import
from keepwhile.actors.model.flags import FEATURE_FLAGS, KEEP_WHILE_BINDINGS, FeatureFlag
from keepwhile.actors.model.records import Binding, Exchange, Flag
from keepwhile.actors.model.vocabulary import Refused
from keepwhile.store.tree import flags
from tests.store.rig import Rig, bodies_of, check_tree


@pytest.fixture
def migrated():
    """Adds flags, and lists the callbacks that have run."""
    ran = []
    added = [
        FeatureFlag("base", "", "stable"),
        FeatureFlag("daring", "", "experimental", ("base",)),
        FeatureFlag("vital", "", "required"),
    ]
    callbacks = {each.name: lambda _, n=each.name: iter(ran.append(n) or ()) for each in added}
    with (
        mock.patch.dict(FEATURE_FLAGS, {each.name: each for each in added}),
        mock.patch.dict(flags.MIGRATIONS, callbacks),
    ):
        yield ran


def enabled(rig):
    return {flag.name for _, flag in rig.tree.all(Flag) if flag.enabled}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, {KEEP_WHILE_BINDINGS, "base", "vital"}),
        ((), {"vital"}),
        (("daring",), {"daring", "base", "vital"}),
    ],
)
def test_what_a_new_folder_enables(migrated, setting, expected):
    assert enabled(Rig(feature_flags=setting)) == expected


def test_an_upgrade_enables_only_required_flags(request):
    rig = Rig()
    ran = request.getfixturevalue("migrated")
    rig.restart()
    assert enabled(rig) == {KEEP_WHILE_BINDINGS, "vital"}
    assert ran == ["vital"]


def test_dependencies_come_first_and_enabling_again_does_nothing(migrated):
    rig = Rig(feature_flags=())
    rig.gateway.ask(EnableFlag("daring"))
    rig.restart()
    before = rig.storage.dump()
    rig.gateway.ask(EnableFlag("daring"))
    assert migrated == ["vital", "base", "daring"]
    assert rig.storage.dump() == before


def test_every_connected_process_must_know_the_flag_and_its_dependencies(migrated):
    rig = Rig(feature_flags=())
    old = rig.join("scheduler-0", "scheduler", flags=["vital", "daring"])
    with pytest.raises(Refused, match="scheduler-0 lacks the feature flag 'base'"):
        rig.gateway.ask(EnableFlag("daring"))
    assert enabled(rig) == {"vital"}
    rig.drop(old)
    rig.gateway.ask(EnableFlag("daring"))
    assert old.attach().reset.final
    assert "'base'" in old.reset.reason


def test_an_unknown_name_is_refused():
    with pytest.raises(Refused, match="no feature flag 'typo'"):
        Rig().gateway.ask(EnableFlag("typo"))
    with pytest.raises(StartupError, match="no flag 'typo'"):
        Rig(feature_flags=("typo",))


def test_the_migration_runs_under_traffic_and_resumes_after_a_crash():
    rig = Rig(feature_flags=())
    gateway = rig.gateway
    queue, other = gateway.declare(), gateway.declare("other")
    bound, unbound = (gateway.put(Exchange("/", name, auto_delete=True)) for name in "ab")
    gateway.ask(Import([Binding(bound, queue, str(key)) for key in range(4500)]))
    gateway.send(EnableFlag(KEEP_WHILE_BINDINGS))
    gateway.publish(other, [b"meanwhile"])
    assert bodies_of(gateway.get(gateway.reader(other), 1)) == [b"meanwhile"]
    assert not enabled(rig)
    rig.crash(reattach=False)
    rig.advance(0)  # Nobody asks again.
    assert enabled(rig) == {KEEP_WHILE_BINDINGS}
    rig.reattach()
    check_tree(rig.store)
    gateway.put(Binding(unbound, queue))
    assert gateway.ask(Delete(queue)).count == 1 + 4501 + 2
