"""A budget for recover that ends after the same work, however busy the host is."""

from itertools import count
from unittest import mock

from dflash_forge.search.budget import Budget

TICKS = 300  # enough to trace a few short replies and start the search


def ticking_clock():
    """A second passes each time that the clock is read."""
    ticks = count()
    return mock.patch.object(Budget, "elapsed", property(lambda _: float(next(ticks))))
