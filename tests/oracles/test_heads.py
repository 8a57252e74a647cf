"""DSpark and Domino against SpecForge's and speculators' classes, and in the engines' loaders."""

import pytest
import torch
from transformers import DynamicCache, Qwen3Config

from dflash_forge import export, validate
from dflash_forge.config.dialects import write_zlab
from dflash_forge.drafters.loader import load_draft_model
from dflash_forge.engines.engine import engine_named
from dflash_forge.rules.case import Case
from tests.oracles.test_export import in_speculators, target  # noqa: F401
from tests.support.chained import NEW, PROMPTS, decoded, fitted, target_and_texts
from tests.support.heads import write_with_head
from tests.support.models import CHAINED, HIDDEN

pytestmark = pytest.mark.oracle


def specforge_twin(drafter):
    """SpecForge's class, built from the config that we write."""
    from specforge.modeling.draft.domino import DominoDraftModel
    from specforge.modeling.draft.dspark import DSparkDraftModel

    config = Qwen3Config(**write_zlab(drafter.config.as_stated()), attn_implementation="eager")
    twin = (DominoDraftModel if drafter.config.get("emb_dim") else DSparkDraftModel)(config)
    twin.load_state_dict(drafter.state_dict())
    return twin.eval()


@torch.no_grad()
def their_drafts(twin, model, text, from_anchor):
    """One block after `text`. SpecForge's DSpark decodes without the anchor's slot, though it
    trains with it, so that slot goes through the head's own sampler."""
    states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    block = torch.tensor([[text[-1], *[twin.mask_token_id] * (twin.block_size - 1)]])
    hidden = twin(
        position_ids=torch.arange(len(text) - 1 + twin.block_size)[None],
        noise_embedding=model.model.embed_tokens(block),
        target_hidden=torch.cat([states[tap + 1] for tap in twin.target_layer_ids], dim=-1),
        is_causal=False,
    )
    if twin.projector_type == "domino" or not from_anchor:
        return twin._sample_draft_tokens(model, hidden, block)[0].tolist()
    if twin.markov_head is None:
        return model.lm_head(hidden).argmax(-1)[0].tolist()
    drafts, _ = twin.markov_head.sample_block_tokens(
        model.lm_head(hidden), first_prev_token_ids=block[:, 0], hidden_states=hidden
    )
    return drafts[0].tolist()


@pytest.mark.parametrize("kind", CHAINED)
def test_every_draft_is_specforges(kind, monkeypatch):
    drafter, model, proposals = fitted(kind), target_and_texts()[0].model, []
    twin, propose = specforge_twin(drafter), drafter.propose

    def recorded(*arguments):
        proposals.append(propose(*arguments))
        return proposals[-1]

    monkeypatch.setattr(drafter, "propose", recorded)
    replies, compared, right, wrong = decoded(drafter), iter(proposals), 0, 0
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        known = len(prompt) + 1
        for step in reply.steps:
            ours = next(compared)[0].tolist()
            if len(ours) == drafter.drafts_per_step:  # the token limit has not cut the block
                text = reply.tokens[:known]
                assert ours == their_drafts(twin, model, text, drafter.config.sample_from_anchor)
                right, wrong = right + step - 1, wrong + len(ours) - step + 1
            known += step
    assert right > 10 and wrong > 10


@pytest.mark.parametrize("kind", ["rnn after the anchor", "domino", "domino unshifted"])
def test_specforges_own_loop_takes_the_same_steps(kind, monkeypatch):
    crop = DynamicCache.crop  # SpecForge passes the length to keep, as transformers once took it

    def crop_to(cache, length):
        if (extra := cache.get_seq_length() - length if length > 0 else -length) > 0:
            crop(cache, -extra)

    monkeypatch.setattr(DynamicCache, "crop", crop_to)
    drafter, model, anchors = fitted(kind), target_and_texts()[0].model, []
    twin, reply = specforge_twin(drafter), decoded(drafter)[0]
    twin.register_forward_pre_hook(
        lambda _, __, given: anchors.append(int(given["position_ids"][0, -twin.block_size])),
        with_kwargs=True,
    )
    twin.spec_generate(model, torch.tensor(PROMPTS[:1]), NEW, None, 0.0)
    theirs = torch.tensor(anchors).diff().tolist()
    whole = sum(anchor + twin.block_size < len(reply.tokens) for anchor in anchors)
    assert whole > 4 and theirs[:whole] == reply.steps[:whole]


@pytest.mark.parametrize("kind", ["vanilla", "gated", "rnn", "narrow"])
@torch.no_grad()
def test_speculators_loads_an_export_and_gives_the_same_bias(kind, tmp_path, target):  # noqa: F811
    source = write_with_head(tmp_path / "drafter", kind)
    theirs = in_speculators(source, tmp_path / "out", target)
    assert theirs.config.sample_from_anchor and bool(theirs.confidence_head) == (kind != "gated")
    tables = target.model.model.embed_tokens.weight, target.model.lm_head.weight
    ours = load_draft_model(Case.open(source, target.folder).reading(), lambda: tables)
    hidden, previous = torch.randn(3, 8, HIDDEN), torch.randint(199, (3, 8))
    bias = theirs.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
    torch.testing.assert_close(
        ours.draft_logits(hidden, previous) - ours.logits(hidden), bias, atol=1e-5, rtol=0
    )


SERVED = {"vllm": ["vanilla", "narrow", "none"], "sglang": ["vanilla", "gated", "rnn", "domino"]}


@pytest.mark.parametrize("engine", SERVED)
def test_servers_load_the_export_and_refuse_specforges_own(engine, in_release, tmp_path, target):  # noqa: F811
    reports, originals = [], []
    for kind in SERVED[engine]:
        anchor = {"sample_from_anchor": False} if kind in ("narrow", "gated") else {}
        source = write_with_head(tmp_path / kind, kind, zeros=True, **anchor)
        reports.append(
            export(source, tmp_path / f"{kind}-out", engine=engine, target=target.folder)
        )
        if kind in ("vanilla", "domino"):
            assert not validate(source, engine=engine).ok
            words = reports[-1].arguments
            originals.append([word.replace(f"{kind}-out", kind) for word in words])
    lines = [*(list(report.arguments) for report in reports), *originals]
    results = in_release(engine, engine_named(engine).version, lines, load=True)
    for report, result in zip(reports, results, strict=False):
        assert (result.get("unfilled"), result.get("draft_tokens")) == ([], report.draft_tokens), (
            result
        )
    for result in results[len(reports) :]:
        assert "markov_rank" in result["error"] or "DominoDraftModel" in result["error"]
