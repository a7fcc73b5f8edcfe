"""Enabling feature flags: one way, in bounded steps, and resumed after a crash."""

import itertools
from collections.abc import Callable, Iterator

from keepwhile.actors.host.settings import StartupError
from keepwhile.actors.model.flags import FEATURE_FLAGS, KEEP_WHILE_BINDINGS
from keepwhile.actors.model.records import Flag, Node
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.store.tree import binding_transaction
from keepwhile.store.tree.metadata import Metadata
from keepwhile.store.tree.tree import Tree

# A flag's enable callback yields the nodes to rewrite. It must be safe to start over.
MIGRATIONS: dict[str, Callable[[Tree], Iterator[Node]]] = {
    KEEP_WHILE_BINDINGS: binding_transaction.add_conditions,
}
_NODES_PER_STEP = 1000


def _with_dependencies(name: str) -> list[str]:
    needed = [
        each for other in FEATURE_FLAGS[name].depends_on for each in _with_dependencies(other)
    ]
    return list(dict.fromkeys([*needed, name]))


class Flags:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._tree = metadata.tree
        self._migration: Iterator[Node] | None = None
        self._waiters: list[tuple[str, Callable[[None], None]]] = []
        # Oldest first, which is the order of their dependencies.
        self.changing = [flag.name for _, flag in self._tree.all(Flag) if not flag.enabled]

    def check_stored(self, where: str) -> None:
        for name in self._tree.begun_flags():
            if name not in FEATURE_FLAGS:
                raise StartupError(
                    f"{where} has the feature flag '{name}' enabled, which this version lacks"
                )

    def begin_initial(self, fresh: bool, chosen: tuple[str, ...] | None) -> None:
        for name in chosen or ():
            if name not in FEATURE_FLAGS:
                known = ", ".join(FEATURE_FLAGS)
                raise StartupError(f"setting feature_flags: no flag '{name}'; there is {known}")
        for name, flag in FEATURE_FLAGS.items():
            wanted = flag.stability == "stable" if chosen is None else name in chosen
            if flag.stability == "required" or (fresh and wanted):
                self._begin(name)
        while fresh and self.changing:
            self.step()

    def enable(
        self, name: str, support: dict[str, list[str]], done: Callable[[None], None]
    ) -> None:
        """`support` has the flags that each connected process knows."""
        if name not in FEATURE_FLAGS:
            raise Refused(Code.NOT_IMPLEMENTED, f"unsupported: no feature flag '{name}'")
        for needed in _with_dependencies(name):
            for process, flags in support.items():
                if needed not in flags:
                    text = f"unsupported: {process} lacks the feature flag '{needed}'"
                    raise Refused(Code.NOT_IMPLEMENTED, text)
        self._begin(name)
        if self._tree.is_enabled(name):
            done(None)
        else:
            self._waiters.append((name, done))

    def _begin(self, name: str) -> None:
        for needed in _with_dependencies(name):
            if not self._tree.has_begun(needed):
                self._metadata.write(Flag(needed, enabled=False))
                self.changing.append(needed)

    def step(self) -> None:
        name = self.changing[0]
        if self._migration is None:
            self._migration = MIGRATIONS[name](self._tree) if name in MIGRATIONS else iter(())
        rewritten = 0
        for node in itertools.islice(self._migration, _NODES_PER_STEP):
            self._metadata.rewrite(node)
            rewritten += 1
        if rewritten < _NODES_PER_STEP:
            self._migration = None
            self._metadata.write(Flag(self.changing.pop(0), enabled=True))
            for _, done in (waiter for waiter in self._waiters if waiter[0] == name):
                done(None)
            self._waiters = [waiter for waiter in self._waiters if waiter[0] != name]
