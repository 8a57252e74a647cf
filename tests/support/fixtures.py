"""Raw configs under tests/fixtures: one invented drafter in each dialect, and targets it fits."""

from pathlib import Path

from tests.support.checkpoints import drafter_shapes

_HOME = Path(__file__).parents[1] / "fixtures"
DRAFTERS = {path.stem: path for path in sorted((_HOME / "drafters").glob("*.json"))}
TARGETS = {path.stem: path for path in sorted((_HOME / "targets").glob("*.json"))}
BLOCK_DRAFTERS = [name for name in DRAFTERS if name != "eagle3"]

SIZES = {"hidden": 384, "layers": 3, "heads": 8, "kv_heads": 2, "head_dim": 64, "mlp": 1024}
SHAPES = drafter_shapes(**SIZES, taps=4)
DFLASH2_SHAPES = drafter_shapes(**SIZES, taps=4, dflash2=True, vocab=5000, group=8, rank=32)
SINKS = {f"layers.{layer}.self_attn.attention_sink_bias": (8,) for layer in range(3)}
REDUCED = {"lm_head.weight": (1200, 384), "d2t": ("I64", (1200,)), "t2d": ("BOOL", (5000,))}
# The variant and the tensors that go with a config.
WEIGHTS = {
    "flat": ("dflash", SHAPES),
    "nested": ("dflash", SHAPES),
    "yarn": ("dflash", drafter_shapes(**SIZES, taps=4, bias=True)),
    "speculators": ("dflash", SHAPES | REDUCED),
    "use_swa": ("mimo", SHAPES | SINKS),
    "dflash2": ("dflash2", DFLASH2_SHAPES),
    "speculators_dflash2": ("dflash2", DFLASH2_SHAPES),
}
