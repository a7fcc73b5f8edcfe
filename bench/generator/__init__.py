"""The load generator: raw sockets on one epoll, compiled so that it does not hide the broker."""

from bench.build import GENERATOR

# Where `bench.build` has compiled these modules, they are found there first.
__path__.insert(0, str(GENERATOR))
