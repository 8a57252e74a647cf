"""Rankings of every embedding row as the mask token. They propose; a race decides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.drafters.dflash.model import Drafter
from dflash_forge.search.candidate import Candidate
from dflash_forge.search.sample import Batch
from dflash_forge.search.scorer import Scorer

DESCENT_STEPS = 8
DESCENT_RATE = 0.1  # of a typical embedding value
CHUNK_ROWS = 8192
SHORTLIST = 2048
RIDGE = 0.01
SOFTENING = 0.3  # of a channel's mean square, below which a value is not cut down
NEAR_THE_TOP = 0.9
TWIN_DISTANCE = 0.1  # of a row's length; SmolLM2's unused rows lie up to 0.08 apart


def rows_the_weights_know(drafter: Drafter, count: int) -> list[int]:
    """The rows that the first layer's query projection amplifies most, and clearly so.

    Nearly every input in training was the mask, so nearly every update lay along it, with large
    values cut down as Adam cuts them. This needs no forward pass, and so holds however wrong the
    other fields are.
    """
    queries = drafter.layers[0].self_attn.q_proj.weight
    queries = queries * drafter.layers[0].input_layernorm.weight.sign()
    typical = _unit(_some_rows(drafter)).square().mean(0)

    def energy(rows: Tensor) -> Tensor:
        rows = _unit(rows)
        updates = _unit(rows * (rows.square() + SOFTENING * typical + 1e-12).rsqrt())
        return F.linear(updates.to(queries), queries).float().square().sum(1)

    scores = _scores(drafter, energy)
    excess, rows = (scores - scores.median()).topk(min(count, len(scores)))
    return list(rows[excess >= NEAR_THE_TOP * excess[0]].tolist())


def rows_by_descent(
    scorer: Scorer, candidate: Candidate, batches: Sequence[Batch], count: int
) -> list[int]:
    """The rows in whose direction a free mask vector moves, starting from the average row.

    Unused tokens stand out by the plain angle. Ordinary ones do once the directions in which
    all rows vary are discounted, so `count` rows are taken by each measure.
    """
    drafter = scorer.drafter
    some = _some_rows(drafter)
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


def twins(drafter: Drafter, token: int) -> list[int]:
    """The other rows that are all but equal to this one, as those of unused tokens can be."""
    own = drafter.embedding[token].to(drafter.fc.weight.device).float()
    distances = _scores(drafter, lambda rows: (rows - own).norm(dim=1))
    close = (distances <= TWIN_DISTANCE * own.norm()).nonzero()[:, 0].tolist()
    return [row for row in close if row != token]


def without_twins(drafter: Drafter, tokens: Sequence[int]) -> list[int]:
    """Of rows that are all but equal, the first."""
    rows = drafter.embedding[list(tokens)].float()
    close = torch.cdist(rows, rows) <= TWIN_DISTANCE * rows.norm(dim=1)
    is_repeat = close.triu(1).any(0).tolist()
    return [token for token, repeats in zip(tokens, is_repeat, strict=True) if not repeats]


def _some_rows(drafter: Drafter) -> Tensor:
    stride = max(1, len(drafter.embedding) // max(CHUNK_ROWS, 4 * drafter.embedding.shape[1]))
    return drafter.embedding[::stride].to(drafter.fc.weight.device).float()


def _scores(drafter: Drafter, score: Callable[[Tensor], Tensor]) -> Tensor:
    device = drafter.fc.weight.device
    chunks = drafter.embedding.split(CHUNK_ROWS)
    return torch.cat([score(rows.to(device).float()) for rows in chunks])


def _best_rows(drafter: Drafter, score: Callable[[Tensor], Tensor], count: int) -> list[int]:
    scores = _scores(drafter, score).nan_to_num(-torch.inf)
    return list(scores.topk(min(count, len(scores))).indices.tolist())


def _unit(rows: Tensor) -> Tensor:
    return F.normalize(rows, dim=1)
