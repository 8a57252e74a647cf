# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.drafter import is_config as is_config
import dataclasses as _dc
import dflash_forge.rules.case as _c
import dflash_forge.rules.check as _k
import dflash_forge.drafters.drafter as _d
import dflash_forge.drafters.registry as _g


@_dc.dataclass(frozen=True)
class Runnable:
    checkpoint: object
    spec: object
    config: object
    origin: object
    findings: tuple

    is_dflash = property(lambda self: _g.variant_named(self.spec.variant).is_dflash)


def runnable(checkpoint, file, target):
    case = _c.Case(_d.Drafter.of(checkpoint, file), target)
    spec = case.reading().config
    found = [f for f in _k.remarks(case) if f.code != "recovered-config-unused" and f not in target.findings]
    return Runnable(checkpoint, spec, case.config_used.raw, file and file.origin, tuple(found))
