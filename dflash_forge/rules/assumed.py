# forwarder
# ruff: noqa
# mypy: ignore-errors
import dflash_forge.rules.provenance as _p
import dflash_forge.rules.target as _t


def assumed_values(case):
    return list(_p.assumed.check(case, case.config))


def other_target(case):
    return _t.recorded_target.check(case, case.config, case.target)
