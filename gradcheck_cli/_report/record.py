"""The one record that every format renders."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._model.records import Finding, Result
from .._model.wording import count

VERDICT_WORDS = {"fail": "failed", "inconclusive": "inconclusive", "pass": "passed", "skipped": "skipped"}
INCOMPLETE = "The run was stopped early, so this report is incomplete."


@dataclass(frozen=True)
class Report:
    results: tuple[Result, ...]
    environment: Mapping[str, object] = field(default_factory=dict)
    seconds: float = 0.0
    findings: tuple[Finding, ...] = ()  # of the run as a whole
    errors: tuple[str, ...] = ()  # why some of what was asked for did not run
    strict: bool = False
    incomplete: bool = False
    verbose: bool = False

    @property
    def counts(self) -> dict[str, int]:
        seen = Counter[str](result.verdict for result in self.results)
        return {verdict: seen[verdict] for verdict in VERDICT_WORDS}

    @property
    def problems(self) -> tuple[str, ...]:
        """Every reason why the run did not do all that was asked."""
        return (INCOMPLETE, *self.errors) if self.incomplete else self.errors

    def fails_on(self, finding: Finding) -> bool:
        return finding.severity == "error" or (self.strict and finding.severity == "warning")

    @property
    def status(self) -> int:
        """The exit status that the contents call for."""
        counts = self.counts
        if counts["fail"] or any(map(self.fails_on, self.findings)):
            return 1
        if self.errors:
            return 2
        return 3 if counts["inconclusive"] or self.incomplete else 0

    @property
    def summary(self) -> str:
        parts = [f"{number:,} {VERDICT_WORDS[verdict]}" for verdict, number in self.counts.items() if number]
        findings = [*self.findings, *(finding for result in self.results for finding in result.findings)]
        severities = Counter(finding.severity for finding in findings)
        if warnings := severities["warning"]:
            parts.append(count(warnings, "warning"))
        if severities["waived"]:
            parts.append(f"{severities['waived']:,} waived")
        return f"{', '.join(parts) or 'no cases'} in {self.seconds:.1f}s"
