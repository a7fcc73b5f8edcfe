"""The feature flags that this version knows. The store holds their state and their migrations."""

from typing import Literal, NamedTuple


class FeatureFlag(NamedTuple):
    name: str
    desc: str
    stability: Literal["required", "stable", "experimental"]
    depends_on: tuple[str, ...] = ()


KEEP_WHILE_BINDINGS = "tie_binding_to_dest_with_keep_while_cond"

FEATURE_FLAGS: dict[str, FeatureFlag] = {
    flag.name: flag
    for flag in (
        FeatureFlag(
            KEEP_WHILE_BINDINGS,
            "Bindings and auto-delete exchanges are removed by their keep_while conditions",
            "stable",
        ),
    )
}
