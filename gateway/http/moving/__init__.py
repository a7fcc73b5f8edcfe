"""The last step of a move: one cluster packs, the other unpacks, and only then the first removes.

Each of `delayed`, `retained` and `sessions` has these three functions, and each may be repeated.
"""
