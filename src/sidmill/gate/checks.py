"""A check, its outcomes, and how checks are shown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

Verdict = Literal["passed", "FAILED", "too few rows to tell", "not run", "accepted"]
TOO_FEW: Verdict = "too few rows to tell"


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    finding: str = ""  # words and figures alone, so that no text from the user's files can become markup
    explained: bool = False  # the finding ends with a likely cause

    @classmethod
    def of(cls, name: str, passed: bool, finding: str, cause: str = "") -> "Check":
        """A failure's finding ends with its likely `cause`."""
        if passed:
            return cls(name, "passed", finding)
        return cls(name, "FAILED", f"{finding}, as if {cause}" if cause else finding, bool(cause))


def accepted(checks: Sequence[Check]) -> list[Check]:
    """The same checks, once a person has said that what failed is real."""
    return [replace(check, verdict="accepted") if check.verdict == "FAILED" else check for check in checks]


def failures(checks: Sequence[Check]) -> str:
    """Their findings, up to the first with a cause. One fault fails many checks, so the rest are only named."""
    failed = [check for check in checks if check.verdict == "FAILED"]
    told = next((number for number, check in enumerate(failed, 1) if check.explained), len(failed))
    others = ", ".join(check.name for check in failed[told:])
    return "; ".join(check.finding for check in failed[:told]) + (others and f" (also failed: {others})")


def tally(checks: Sequence[Check]) -> str:
    """Sentences on how many checks passed, and on those that neither passed nor failed. Each has a space before it."""
    groups: dict[str, list[str]] = {}
    for check in checks:
        if check.verdict not in ("passed", "FAILED"):
            why = f", as {check.finding}" if check.verdict == "not run" else ""
            groups.setdefault(check.verdict.capitalize() + why, []).append(check.name)
    passed = sum(check.verdict == "passed" for check in checks)
    count = f" Checks passed: {passed} of {len(checks)}." if checks else ""
    return count + "".join(f" {heading}: {', '.join(names)}." for heading, names in groups.items())


def table(checks: Sequence[Check]) -> str:
    """In Markdown."""
    rows = [f"| {check.name} | {check.verdict} | {check.finding} |" for check in checks]
    return "\n".join(["| check | outcome | finding |", "|---|---|---|", *rows])
