# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.core.progress import silent
from dflash_forge.targets import target as _t
class TargetFiles(_t.Target):
    vocabulary = _t.Target.tables
    @classmethod
    def fetch(cls, facts, progress=silent):
        target = cls(facts, progress)
        target.stored
        return target
def place(request, facts, drafters, *, target=True):
    planner = _t.Target(facts).planner(request)
    return planner.live(drafters) if target else planner.replay(drafters, target_runs=False)
