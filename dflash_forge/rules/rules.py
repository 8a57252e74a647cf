# forwarder
# ruff: noqa
# mypy: ignore-errors
import types as _t
import dflash_forge.rules.check as _c
import dflash_forge.core.findings as _f


def diagnose(case):
    found = []
    given = _c.evidence_of(case, found)
    for rule in _c.RULES:
        if rule.id not in ("engine", "every-engine", "schema", "assumed", "recovered-config") and not rule.lacks(given):
            found += [each for each in rule.run(given) if isinstance(each, _f.Finding)]
            if rule.id == "is-dflash" and found:
                break
    return _t.SimpleNamespace(findings=tuple(found))
