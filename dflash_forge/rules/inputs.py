# forwarder
# ruff: noqa
# mypy: ignore-errors
import dataclasses as _dc, types as _t
import dflash_forge.rules.case as _c
import dflash_forge.drafters.drafter as _d
import dflash_forge.drafters.config_file as _f
import dflash_forge.engines.release as _r


@_dc.dataclass(frozen=True)
class CheckInputs(_c.Case):
    path: object = None

    def __post_init__(self):
        if self.path:
            file = _dc.replace(self.drafter.config, path=self.path)
            vars(self)["drafter"] = _dc.replace(self.drafter, config=file)

    typed = property(lambda self: _t.SimpleNamespace(findings=self.config.unusable))
    spec = property(lambda self: self.config.spec)
    origin = property(lambda self: self.config.origin)
    layout = property(lambda self: self.config.layout)


def examine(config, origin, *, anatomy=None, target=None, from_gguf=False, engine=None):
    drafter = _d.Drafter("", None, anatomy, _f.ConfigFile(origin, config, from_gguf=from_gguf))
    return CheckInputs(drafter, target, engine and _r.Release.parse(engine))
