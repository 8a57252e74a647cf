# forwarder
# ruff: noqa
# mypy: ignore-errors
import dflash_forge.rules.provenance as _p
import dflash_forge.rules.case as _c
import dflash_forge.drafters.drafter as _d


def unused_recovered(in_use, checkpoint, command):
    return list(_p.recovered_config.check(_c.Case(_d.Drafter("", checkpoint, None, in_use), rerun=command)))
