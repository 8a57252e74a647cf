# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.compare import USUAL_BUDGET as USUAL_BUDGET
from dflash_forge.commands.compare import MOST_TREE_NODES as MOST_TREE_NODES
from dflash_forge.commands.compare import compare as compare
from dflash_forge.commands.compare import _several as _several
from dflash_forge.commands.compare import _tree_budgets as _tree_budgets
__all__ = ['USUAL_BUDGET', 'MOST_TREE_NODES', 'compare', '_several', '_tree_budgets']
