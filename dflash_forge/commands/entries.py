# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.drafter import OWN_HEAD as OWN_HEAD
__all__ = ['OWN_HEAD']


import dataclasses as _dc
import dflash_forge.drafters.drafter as _d
import dflash_forge.drafters.reading as _r
CHANGE_THE_MEANING = ("config-inferred", "config-fallback", "config-shared")


class Entry:
    def __init__(self, d):
        self.drafter, self.name, self.checkpoint, self.config = d, d.name, d.checkpoint, d.config

    def for_target(self, target, progress):
        from dflash_forge.commands.runnable import Runnable, runnable
        d = self.drafter
        if not d.variant.runs_as_given:
            ready = runnable(d.checkpoint, d.config, target)
            return _dc.replace(ready, findings=(*ready.findings, *d.notices))
        r, found = _r.reading_as_given(d, target, progress)
        file = _d.find_config(target.name) if d.variant.name == "mtp" else d.config
        return Runnable(r.checkpoint, r.config, file.raw, file.origin, (*found, *d.notices))


def open_entries(sources, progress, config=None, *, headers_only=False):
    return [Entry(d) for d in _d.open_drafters(sources, config=config, download=not headers_only, progress=progress)]
