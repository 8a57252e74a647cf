# forwarder
# ruff: noqa
# mypy: ignore-errors
from collections import namedtuple
from dflash_forge.targets import size as _s, placement as _p, machine as _m
Setting = namedtuple("Setting", "device dtype kept_dtype spare findings")
class TargetSize(_s.TargetSize):
    is_small = property(lambda self: _p.Planner(self, None, _m.Machine.here())._is_small)
def _old(p): return Setting(p.home, p.dtype, p.states_dtype, p.spare, p.findings)
def stream_setting(request, size, longest, machine): return _old(_p.Planner(size, request, machine).streamed(longest))
def cpu_setting(request, size, machine): return _old(_p.Planner(size, request, machine).streamed_on_cpu())
def seconds_for(size, setting, tokens, new, read): return size.seconds(setting.device, setting.dtype, tokens, new, read / size.stored_bytes)
