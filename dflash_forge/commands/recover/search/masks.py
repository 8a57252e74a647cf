"""Rankings of every embedding row as the mask token. They propose; a race decides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.commands.recover.search.candidate import Candidate
from dflash_forge.commands.recover.search.sample import Batch
from dflash_forge.commands.recover.search.scorer import Scorer
from dflash_forge.variants.dflash.model import Drafter

DESCENT_STEPS = 8
DESCENT_RATE = 0.1  # of a typical embedding value
CHUNK_ROWS = 8192
SHORTLIST = 2048
RIDGE = 0.01


def rows_the_weights_know(drafter: Drafter, count: int) -> list[int]:
    """The rows that the first layer's key projection amplifies most.

    Nearly every input in training was the mask, so nearly every update lay along it. This needs
    no forward pass, and so holds however wrong the other fields are.
    """
    layer = drafter.layers[0]
    keys = layer.self_attn.k_proj.weight * layer.input_layernorm.weight
    return _best_rows(drafter, lambda rows: F.linear(_unit(rows).to(keys), keys).norm(dim=1), count)


def rows_by_descent(
    scorer: Scorer, candidate: Candidate, batches: Sequence[Batch], count: int
) -> list[int]:
    """The rows in whose direction a free mask vector moves, starting from the average row.

    Unused tokens stand out by the plain angle. Ordinary ones do once the directions in which
    all rows vary are discounted, so `count` rows are taken by each measure.
    """
    drafter = scorer.drafter
    stride = max(1, len(drafter.embedding) // max(CHUNK_ROWS, 4 * drafter.embedding.shape[1]))
    some = drafter.embedding[::stride].to(scorer.device).float()
    centre = some.mean(0)
    shift = _descend(scorer, candidate, batches, centre, DESCENT_RATE * float(some.std()))
    plain = _best_rows(drafter, lambda rows: _unit(rows - centre) @ shift, count)

    covariance = some.T.cov()
    covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-12)
    whiten = torch.linalg.cholesky(covariance).inverse()
    direction = whiten.T @ (whiten @ shift)
    shortlist = _best_rows(drafter, lambda rows: _unit(rows - centre) @ direction, SHORTLIST)
    whitened = (drafter.embedding[shortlist].to(centre) - centre) @ whiten.T
    order = (_unit(whitened) @ (whiten @ shift)).argsort(descending=True)[:count]
    return plain + [shortlist[at] for at in order.tolist()]


@torch.enable_grad()
def _descend(
    scorer: Scorer, candidate: Candidate, batches: Sequence[Batch], start: Tensor, rate: float
) -> Tensor:
    shift = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.Adam([shift], lr=rate)
    for batch in islice(cycle(batches), DESCENT_STEPS):
        scorer.loss_with_mask(candidate, batch, start + shift).backward()
        optimizer.step()
        optimizer.zero_grad()
    return shift.detach().nan_to_num()


def rows_nearest(drafter: Drafter, token: int, count: int) -> list[int]:
    """Unused tokens were never trained, and can be all but equal."""
    own = drafter.embedding[token].to(drafter.fc.weight.device).float()
    nearest = _best_rows(drafter, lambda rows: -(rows - own).norm(dim=1), count + 1)
    return [row for row in nearest if row != token][:count]


def _best_rows(drafter: Drafter, score: Callable[[Tensor], Tensor], count: int) -> list[int]:
    device = drafter.fc.weight.device
    scores = torch.cat(
        [score(rows.to(device).float()) for rows in drafter.embedding.split(CHUNK_ROWS)]
    )
    rows: list[int] = scores.nan_to_num(-torch.inf).topk(min(count, len(scores))).indices.tolist()
    return rows


def _unit(rows: Tensor) -> Tensor:
    return F.normalize(rows, dim=1)
