"""The search for the reading that predicts a server's steps.

A reading can beat the leader only on the steps that the leader gets wrong. So each tries those
first, the one with the fewest misses goes next, and most are out after a few dozen blocks.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace

from dflash_forge.drafters.loader import require_loadable
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.reference import all_references
from dflash_forge.engines.client import Client
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.release import Release
from dflash_forge.measure.excerpt import excerpt_of
from dflash_forge.measure.prober import Exchange, Probed, Prober
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.replay import accepted_at
from dflash_forge.measure.reports import ProbeSettings
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.texts import Text, TextOptions
from dflash_forge.measure.trace import every_layer
from dflash_forge.rules.case import Case
from dflash_forge.rules.parity import Parity, judge_parity, without_steps
from dflash_forge.rules.predictions import Prediction, ServerStep, Trial, sign_test
from dflash_forge.rules.release_readings import as_read_by, fault_readings
from dflash_forge.search.nearest_rivals import NearestRivals
from dflash_forge.search.rivals import MASK, SEARCHED, Rivals, behaviour
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.machine import PlacementOptions
from dflash_forge.targets.weights import quiet_transformers

FIRST_LOOK = 16  # steps; each further look doubles those seen
CENTRES = 2  # readings around which other values are tried, while none fits
REFINEMENTS = 5  # rounds of rivals around the leader, for a rarer value or a second fault
MOST_MASKS = 48
FLOAT32_BYTES = 4
LEAST_MENDED = 0.25  # of the misses of a leader that does not fit; a lesser gain leads nowhere


def probe_parity(
    case: Case,
    client: Client,
    settings: ProbeSettings,
    prompts: Sequence[Prompt],
    placement: PlacementOptions,
) -> tuple[Probed, Parity]:
    """One round of prompts gives the server's acceptance and its steps; one pass traces them."""
    assert case.server
    reading, target, tokens = case.reading(), case.require_target(), settings.max_new_tokens
    options = TextOptions("server", tuple(prompts), new_tokens=tokens, **settings.reasoning)
    with Runner(target, options, placement, case.progress) as runner:
        require_loadable(reading)
        chat = runner.chat
        planned = chat.texts(options)  # without those that do not fit

        def asked(prompt: Prompt) -> Text:
            return chat.texts(replace(options, prompts=(prompt,)))[0]

        prober = Prober(client, case.server, settings, lambda each: asked(each).tokens)
        probed = prober.send(planned.prompts, case.progress)
        # A prompt that was sent twice is one piece of evidence.
        usable = {x.prompt.key: x for x in probed.exchanges if x.whole_steps}
        accepts = any(step.accepted for each in usable.values() for step in each.whole_steps)
        if not (usable and (accepts or probed.score.steps)):
            parity = without_steps(case.server.engine, probed)
            return probed, replace(parity, findings=(*parity.findings, *chat.findings))
        texts = [
            chat.answered(asked(x.prompt), x.reply, tokens, client.url) for x in usable.values()
        ]
        layers = every_layer(target.num_hidden_layers)
        kept = excerpt_of(texts, len(layers) * target.hidden_size * FLOAT32_BYTES) or [0]
        exchanges = [list(usable.values())[index] for index in kept]
        runner.answered = planned.with_items(texts[i] for i in kept)
        runner.prepare([reading], layers)
        sent = [*planned.prompts, *(x.prompt for x in probed.exchanges if x.prompt not in prompts)]
        numbers = [sent.index(each.prompt) + 1 for each in exchanges]
        trial = _search(case, runner, exchanges, numbers, probed.score.drafts_per_step)
        gain = None
        if trial.is_misread:
            found, written = (runner.score(x.reading) for x in (trial.best, trial.written))
            gain = found.against(written)
    parity = judge_parity(
        case, trial, gain, are_steps_sure=all(x.are_steps_true for x in exchanges)
    )
    # What foreign text means here, the verdict says.
    found_too = [each for each in runner.findings if each not in trial.texts.findings]
    findings = (*parity.findings, *found_too, *case.reading_findings)
    return probed, replace(parity, target_passes=runner.passes, findings=findings)


@quiet_transformers()  # it logs remarks on rival RoPE settings, which are not the user's
def _search(
    case: Case,
    runner: Runner,
    exchanges: Sequence[Exchange],
    numbers: list[int],
    drafts: int | None,
) -> Trial:
    """There is an exchange for each text of the trace. `drafts` is the server's count."""
    texts = runner.trace.texts
    steps = tuple(
        ServerStep(index, text.prompt_length + step.anchor, step.accepted, step.drafted or drafts)
        for index, (text, exchange) in enumerate(zip(texts, exchanges, strict=True))
        for step in exchange.whole_steps
    )
    drafts = max(step.drafted or 0 for step in steps) or None
    race = _Race(runner, Trial(steps, texts, numbers, ()), case.reading(), drafts)
    written = race.trial.written.reading
    nearest = NearestRivals(case, written, runner, runner.trace)
    rivals = nearest.rivals(race.length)
    for reading, faults in _misreadings(case, written):
        race.enter(reading, faults)
    race.run(rivals)
    masks = nearest.masks.rivals(written.config[MASK], _likely_masks(case, written))
    for _ in range(REFINEMENTS):
        best = race.trial.best
        for readings, within in _further(race, nearest.target, masks, rivals):
            race.run(readings, within)
            if race.trial.best is not best:
                break
        else:
            break
    race.find_runner_up()
    return race.trial


def _further(
    race: _Race, target: TargetFacts, masks: Sequence[int], rivals: Sequence[Reading]
) -> Iterator[tuple[list[Reading], Set[str] | None]]:
    """Readings that may beat the best so far, the likeliest first; and what they may change."""
    trial, best, written = race.trial, race.trial.best, race.trial.written.reading
    if trial.fits(best) and (best.faults or not (best.changes and best.missed)):
        return
    centres = [best] if trial.fits(best) else race.most_promising()
    around = [(Rivals(x.reading, target, race.length, written), x.settings) for x in centres]
    for each, settings in around:
        yield each.windows() + each.near_windows() + each.round_thetas(), settings
    if not trial.fits(best, leeway=0.5):
        yield from ((each.nearest(masks), settings) for each, settings in around)
    if not trial.fits(best):  # then a second field may differ too
        yield [best.reading.changed(**each.changes_from(written)) for each in rivals], None


def _misreadings(case: Case, reading: Reading) -> Iterator[tuple[Reading, list[KnownFault]]]:
    """Whatever the server calls itself: forks and nightlies keep old faults."""
    assert case.release
    own, engine = case.release, case.release.engine
    faults = fault_readings(case, reading, engine)
    # Of faults that act alike, the first is named.
    faults.sort(key=lambda pair: not own.may_have(pair[0]))
    yield from ((each, [fault]) for fault, each in faults)
    for release in Release.all_read(engine):
        yield as_read_by(case, reading, release), [x for x, _ in faults if release.has(x)]


def _likely_masks(case: Case, reading: Reading) -> list[int]:
    """Off by one, copied from another drafter, or any special token."""
    target, own = case.require_target(), reading.config[MASK]
    copied = (each.values.get(MASK) or 0 for each in all_references())
    tokens = dict.fromkeys(
        (own - 1, own + 1, *copied, *(target.tokens.added if target.tokens else ()))
    )
    return [token for token in tokens if 0 <= token < target.vocab_size][:MOST_MASKS]


class _Race:
    def __init__(self, runner: Runner, trial: Trial, reading: Reading, drafts: int | None) -> None:
        """The server's count of drafts sets the size of its block, or cuts a whole one short."""
        self.runner, self.trial = runner, trial
        self.length = max(len(text.tokens) for text in trial.texts)
        self.order = random.Random(0).sample(trial.steps, len(trial.steps))
        self.unfinished: list[Prediction] = []
        more = (drafts or reading.config.drafts_per_step) - reading.config.drafts_per_step
        sizes = [reading.config.block_size + more, *[reading.config.block_size] * (more < 0)]
        tried = [Prediction(reading.changed(block_size=size)) for size in sizes]
        for each in tried:
            self._predict(each, self.order)
        written = min(tried, key=lambda each: len(each.missed))
        self.trial = replace(trial, predictions=(written,))
        self.entered = {self._key(written)}

    def enter(
        self, reading: Reading, faults: Sequence[KnownFault] = (), within: Set[str] | None = None
    ) -> None:
        """Unless it drafts like an earlier one, or changes a setting that is not `within` those."""
        if reading.config.missing:  # two changes together can leave sliding layers no window
            return
        new = Prediction(reading, reading.changes_from(self.trial.written.reading), faults)
        is_wanted = "block_size" not in new.changes and new.settings <= (within or new.settings)
        if is_wanted and (key := self._key(new)) not in self.entered:
            self.entered.add(key)
            self.unfinished.append(new)

    def run(self, readings: Iterable[Reading], within: Set[str] | None = None) -> None:
        """Until each has predicted every step, or has no chance."""
        for reading in readings:
            self.enter(reading, within=within)
        while running := list(filter(self._has_a_chance, self.unfinished)):
            done = len(self.entered) - len(running)
            self.runner.progress("Replaying the server's steps", done, len(self.entered))
            self._advance(min(running, key=lambda each: len(each.missed)))

    def most_promising(self) -> list[Prediction]:
        """A wrong value for the right field mends many steps, though it may break as many."""
        missed, best = self.trial.written.missed, self.trial.best

        def mended(each: Prediction) -> float:
            tried = missed & each.accepted.keys()
            return len(tried - each.missed) / max(len(tried), 1)

        entrants = *self.trial.predictions, *self.unfinished
        by_settings: dict[Set[str], Prediction] = {}
        for each in (best, *sorted(entrants, key=mended, reverse=True)):
            by_settings.setdefault(each.settings, each)
        return [each for each in by_settings.values() if each.changes][:CENTRES]

    def find_runner_up(self) -> None:
        """The best that differs from the leader, or failing that one that was close behind."""
        while self.unfinished:
            closest = min(self.unfinished, key=lambda each: len(each.missed))
            known = self.trial.runner_up(self.trial.best)
            if known and len(known.missed) <= len(closest.missed):
                return
            is_far = len(closest.missed) > len(self.trial.leader.missed) + FIRST_LOOK
            self._advance(closest, len(self.order) if is_far else None)
            if is_far:
                return

    def _has_a_chance(self, entrant: Prediction) -> bool:
        """To be told from the leader no longer, with the luck of two more steps mended."""
        leader = self.trial.leader
        tried = leader.missed & entrant.accepted.keys()
        mended, broken = len(tried - entrant.missed), len(entrant.missed - leader.missed)
        hope = mended + len(leader.missed - tried) * min(1, (mended + 2) / max(len(tried), 1))
        if not self.trial.fits(leader):
            return hope - broken >= LEAST_MENDED * len(leader.missed)
        return sign_test(broken, hope) < leader.bar_over(entrant)

    def _advance(self, entrant: Prediction, count: int | None = None) -> None:
        missed = self.trial.leader.missed
        unseen = [step for step in self.order if step not in entrant.accepted]
        unseen.sort(key=lambda step: step not in missed)
        count = count or max(FIRST_LOOK, len(entrant.accepted))
        self._predict(entrant, unseen[:count])
        if count >= len(unseen):
            self.unfinished.remove(entrant)
            self.trial = replace(self.trial, predictions=(*self.trial.predictions, entrant))

    def _predict(self, entrant: Prediction, steps: Sequence[ServerStep]) -> None:
        reading, places = entrant.reading, [step[:2] for step in steps]
        model, trace = self.runner.load(reading), self.runner.trace
        accepted = accepted_at(model, trace, reading.layers, places)
        for step in steps:
            entrant.record(step, accepted[step[:2]])

    def _key(self, entrant: Prediction) -> str:
        """Equal for readings that draft alike on these texts."""
        others = [x for x in entrant.changes.items() if x[0] not in (*SEARCHED, "raw_last_tap")]
        return behaviour(entrant.reading, self.length) + repr(others)
