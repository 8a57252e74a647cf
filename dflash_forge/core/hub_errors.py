"""What the hub's refusals mean, as its own library reads them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from dflash_forge.core.findings import ForgeError


def refusal(repo: str, status: int, headers: Mapping[str, str]) -> ForgeError:
    """`repo` is an id, with any @revision."""
    name, _, revision = repo.partition("@")
    reason, said = headers.get("x-error-code"), headers.get("x-error-message", "")
    if reason == "GatedRepo":
        return ForgeError(
            "hub-gated",
            f"{repo} is gated, and your token, if any, has no access to it.",
            f"Request access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN.",
        )
    if reason == "RevisionNotFound":
        return ForgeError(
            "hub-revision-not-found",
            f"{name} has no revision {revision or 'main'}.",
            "Check the branch, tag or commit after the @.",
        )
    if reason == "EgressLimitReached" or status == 402:
        return ForgeError(
            "hub-egress-limit",
            f"The hub refused {repo}: your account has reached its egress (download) limit. "
            f"{said[:300]}".strip(),
            "Wait for the allowance to renew, raise it in your plan, or give a local path.",
        )
    if said == "Access to this resource is disabled.":
        return ForgeError(
            "hub-disabled",
            f"{repo} has been disabled on the hub, so no token can read it.",
            f"See https://huggingface.co/{name} for why, and use another repo or a local copy.",
        )
    if status == 403 or "Invalid credentials" in said:
        return ForgeError(
            "hub-forbidden",
            f"The hub refused access to {repo} (HTTP {status}).",
            "Check that your token is valid and may read this repo (`hf auth login`).",
        )
    if status in (401, 404):
        return not_found(repo)
    if status == 429:
        wait = requested_wait(status, headers)
        return ForgeError(
            "hub-rate-limited",
            f"The hub's rate limit stopped the request for {repo}.",
            f"Try again in {f'{wait} seconds' if wait else 'a few minutes'}; "
            "logging in (`hf auth login`) raises the limit.",
        )
    return unreachable(repo, f"it answered HTTP {status}")


def requested_wait(status: int, headers: Mapping[str, str]) -> int | None:
    """In seconds. Every reply has a RateLimit header, which counts only once nothing remains."""
    reset = re.search(r"\br=0; ?t=([0-9]{1,9})", headers.get("ratelimit", ""))
    if status == 429 and reset:
        return int(reset[1])
    after = headers.get("retry-after", "")
    return int(after) if re.fullmatch("[0-9]{1,9}", after) else None


def unreachable(repo: object, cause: str) -> ForgeError:
    return ForgeError(
        "hub-unreachable",
        f"The hub cannot be reached to read {repo}: {cause}.",
        "Check the network, any proxy and HF_ENDPOINT, or give a local path to work offline.",
    )


def not_found(repo: object) -> ForgeError:
    return ForgeError(
        "hub-not-found",
        f"{repo} was not found, as a path or on the hub (a private repo looks the same).",
        "Check the spelling; for a private repo, run `hf auth login` or set HF_TOKEN.",
    )
