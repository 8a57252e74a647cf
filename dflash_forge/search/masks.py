"""Choosing the mask token. Rankings of every embedding row propose, and a race decides.

The mask's row is added at every draft position, so among all rows some tune the drafter to the text
at hand, as a soft prompt would. Such a row beats the true one by a little, on held-out text too.
So the row that the weights know best stays, unless another wins by far.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn import functional as F

from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.reading import Reading
from dflash_forge.search.smooth_score import CONFLICT, SOME, Batches, SmoothScorer, race

MOST_KNOWN, FINALISTS = 32, 6  # of the rows that the weights know
NEAR_THE_TOP = 0.9
SOFTENING = 0.3  # of a channel's mean square, below which a value is not cut down
PROPOSALS = 4  # by each of the descent's two measures
DESCENT_STEPS = 8
DESCENT_RATE = 0.1  # of a typical embedding value
SHORTLIST = 2048
RIDGE = 0.01
SAMPLED_ROWS = 8192
CHUNK = 256  # rows
SKETCH = 64  # directions
TWIN_DISTANCE = 0.1  # of a row's length; SmolLM2's unused rows lie up to 0.08 apart


class Masks:
    """The tokens that could be the mask. There are none if a file gives the mask's row."""

    def __init__(
        self,
        model: DFlashModel,
        usual: Sequence[int],
        read_rows: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Of `usual`, the most usual comes first. `read_rows` reads the embedding from its file."""
        self.model, self.embedding, self.device = model, model.embedding, model.fc.weight.device
        self.read_rows = read_rows or self.embedding.__getitem__
        self.is_open = model.vocabulary.mask_row is None
        self.usual = usual
        self.known = self._known() if self.is_open else []
        self.tokens = [*self._without_twins(self.known)[:FINALISTS], *usual]

    def choose(
        self, scorer: SmoothScorer, best: Reading, batches: Batches, *, descend: bool
    ) -> Reading:
        if not self.is_open:
            return best
        if descend:
            self.tokens += self._by_descent(scorer, best, batches)
        first, *rest = (best.changed(mask_token_id=t) for t in self._without_twins(self.tokens))
        return race(scorer, first, rest, batches, bar=SOME, least=CONFLICT)

    def rivals(self, token: int, further: Sequence[int] = ()) -> list[int]:
        """One for each answer but this token's. Of twins, the most usual."""
        tokens = [token, *self.usual, *self.tokens, *further]
        return self._without_twins(tokens)[1:] if self.is_open else []

    def twins(self, token: int) -> list[int]:
        """It and the rows all but equal to it, as unused tokens' can be. The most usual leads."""
        if not self.is_open:
            return [token]
        own = self.embedding[token].to(self.device).float()
        distances = self._scores(lambda rows: (rows - own).norm(dim=1))
        close = (distances <= TWIN_DISTANCE * own.norm()).nonzero()[:, 0].tolist()
        return list(dict.fromkeys([*(row for row in self.usual if row in close), token, *close]))

    def _without_twins(self, tokens: list[int]) -> list[int]:
        rows = self.embedding[tokens].float()
        close = torch.cdist(rows, rows) <= TWIN_DISTANCE * rows.norm(dim=1)
        is_repeat = close.triu(1).any(0).tolist()
        return [token for token, repeats in zip(tokens, is_repeat, strict=True) if not repeats]

    def _known(self) -> list[int]:
        """The rows that the first layer's query projection amplifies most, and clearly so.

        Nearly every input in training was the mask, so nearly every update lay along it, with
        large values cut down as Adam cuts them. This needs no forward pass, and so holds however
        wrong the other fields are.
        """
        layer = self.model.layers[0]
        queries = (layer.self_attn.q_proj.weight * layer.input_layernorm.weight.sign()).float()
        some = self._some_rows(SHORTLIST)
        typical = F.normalize(some).square().mean(0)

        def energy(rows: Tensor, matrix: Tensor = queries) -> Tensor:
            rows = F.normalize(rows)
            updates = F.normalize(rows * (rows.square() + SOFTENING * typical + 1e-12).rsqrt())
            return F.linear(updates, matrix).square().sum(1)

        # All rows by the whole projection would be 10 TFLOP at 27B. Its leading directions do.
        start = torch.randn(queries.shape[1], SKETCH, generator=torch.Generator().manual_seed(0))
        leading = torch.linalg.qr(queries @ (queries.T @ (queries @ start.to(queries)))).Q
        rough = self._scores(partial(energy, matrix=leading.T @ queries))
        rows = rough.topk(min(2 * CHUNK, len(rough))).indices.cpu()
        excess = energy(self._rows(rows)) - energy(some[::4]).median()
        excess, order = excess.cpu().topk(min(MOST_KNOWN, len(rows)))
        return list(rows[order][excess >= NEAR_THE_TOP * excess[0]].tolist())

    def _by_descent(self, scorer: SmoothScorer, reading: Reading, batches: Batches) -> list[int]:
        """The rows in whose direction a free mask vector moves, starting from the average row.

        Unused tokens stand out by the plain angle. Ordinary ones do once the directions in which
        all rows vary are discounted.
        """
        some = self._some_rows(max(SAMPLED_ROWS, 4 * self.embedding.shape[1]))
        centre = some.mean(0)
        with torch.enable_grad():
            free = torch.zeros_like(centre, requires_grad=True)
            optimizer = torch.optim.Adam([free], lr=DESCENT_RATE * float(some.std()))
            for batch in islice(cycle(batches), DESCENT_STEPS):
                scorer.loss_with_mask(reading, batch, centre + free).backward()
                optimizer.step()
                optimizer.zero_grad()
        shift = free.detach().nan_to_num()

        def along(direction: Tensor, count: int) -> list[int]:
            scores = self._scores(lambda rows: F.normalize(rows - centre) @ direction)
            best = scores.nan_to_num(-torch.inf).topk(min(count, len(scores)))
            return list(best.indices.tolist())

        covariance = some.T.cov()
        covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-12)
        whiten = torch.linalg.cholesky(covariance).inverse()
        shortlist = along(whiten.T @ (whiten @ shift), SHORTLIST)
        whitened = (self.embedding[shortlist].to(centre) - centre) @ whiten.T
        order = (F.normalize(whitened) @ (whiten @ shift)).argsort(descending=True)[:PROPOSALS]
        return along(shift, PROPOSALS) + [shortlist[at] for at in order.tolist()]

    def _rows(self, tokens: Tensor) -> Tensor:
        """A few at a time: scattered rows of a mapped file bring their neighbours into memory."""
        return torch.cat([self.read_rows(x).to(self.device).float() for x in tokens.split(CHUNK)])

    def _some_rows(self, count: int) -> Tensor:
        total = len(self.embedding)
        return self._rows(torch.arange(0, total, max(1, total // count)))

    def _scores(self, score: Callable[[Tensor], Tensor]) -> Tensor:
        """Filled in place: small results kept between large chunks would pin the freed memory."""
        scores = torch.empty(len(self.embedding), device=self.device)
        for tokens in torch.arange(len(scores)).split(CHUNK):
            scores[tokens] = score(self._rows(tokens))
        return scores
