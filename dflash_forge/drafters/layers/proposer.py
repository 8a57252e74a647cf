# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.model import Pick as Pick
from dflash_forge.drafters.model import Proposal as Proposal
from dflash_forge.drafters.model import LiveDrafts as LiveDrafts
from dflash_forge.drafters.model import ReplayDrafts as ReplayDrafts
from dflash_forge.drafters.model import DraftModel as Proposer

__all__ = ["Pick", "Proposal", "LiveDrafts", "ReplayDrafts", "Proposer"]
