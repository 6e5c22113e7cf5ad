"""From a variant that fails to the smallest that does, and the condition that its size has to meet."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from .mutations import Variant
from .resizing import Size

Fails = Callable[[Variant], bool | None]  # None for a variant that is not valid
Phrase = tuple[str, Callable[[int], bool]]  # a condition on a length, in words and as a test

SWEEP = (*range(1, 10), *(block + offset for block in (16, 32, 64, 128, 256) for offset in (0, 1, -1)))
MAX_BISECTIONS = 10
MAX_LISTED = 4  # failing lengths, where no phrase fits them
MAX_MULTIPLIED = 2  # of the shortest lengths that pass, to see whether their multiples do


def shrink(variant: Variant, sizes: Sequence[Size], fails: Fails) -> tuple[Variant, list[str]]:
    """Return the smallest variant that still fails, and a clause for each of its mutations."""
    for mutation in variant:
        if len(variant) > 1 and fails(without := tuple(other for other in variant if other is not mutation)):
            variant = without
    clauses = [mutation.text for mutation in variant]
    for position, mutation in enumerate(variant):
        if mutation.size:
            size = next(size for size in sizes if size.name == mutation.dimension)

            def at(length: int, size: Size = size, position: int = position, variant: Variant = variant) -> Variant:
                return (*variant[:position], size.to(length), *variant[position + 1 :])

            results = _sweep(size, mutation.size, lambda length: fails(at(length)))
            variant = at(_least_failing(results))
            clauses[position] = f"{size.name} {condition(results, size.value, size.twin)}"
    return variant, clauses


def _sweep(size: Size, failing: int, fails: Callable[[int], bool | None]) -> dict[int, bool]:
    """Try lengths that tell the usual conditions apart, and return for each valid one whether it fails."""
    results: dict[int, bool | None] = {size.value: False, failing: True}

    def visit(length: int) -> None:
        if length not in results and length > 0:
            results[length] = fails(length) if size.allows(length) else None

    for length in (*SWEEP, size.value - 1, size.value + 1, size.value + 2, failing - 1, failing + 1):
        visit(size.at_least(length))
    for _ in range(MAX_BISECTIONS):
        if between := _untried_below_failure(size, results):
            visit(between[len(between) // 2])
    first = _least_failing(results)
    for length in (first + 1, 2 * first - 2, 2 * first - 1, 2 * first, 3 * first - 3):
        visit(length)
    for length in sorted(n for n, failed in results.items() if failed is False and n > 1)[:MAX_MULTIPLIED]:
        visit(2 * length)
    return {length: failed for length, failed in results.items() if failed is not None}


def _least_failing(results: Mapping[int, bool | None]) -> int:
    return min(length for length, failed in results.items() if failed)


def _untried_below_failure(size: Size, results: Mapping[int, bool | None]) -> list[int]:
    """Return the lengths still to try between the least that fails and the nearest below it that passes."""
    first = _least_failing(results)
    below = max((length for length, failed in results.items() if failed is False and length < first), default=first)
    return [n for n in range(below + 1, first) if size.allows(n) and n not in results]


def condition(results: Mapping[int, bool], example: int, twin: str = "") -> str:
    """Return the first phrase that fits every length that was tried.

    A length of 1 is often a case apart, and may pass.
    """
    failing = sorted(length for length, failed in results.items() if failed)
    for phrase, holds in _phrases(results, failing, example, twin):
        if all(holds(length) == failed for length, failed in results.items() if length > 1 or failed):
            return phrase
    listed = ", ".join(map(str, failing[:MAX_LISTED]))
    if len(failing) > MAX_LISTED:
        listed += ", ..."
    return f"is one of {listed} ({len(failing)} of the {len(results)} lengths tried)"


def _phrases(results: Mapping[int, bool], failing: Sequence[int], example: int, twin: str) -> Iterator[Phrase]:
    first, last = failing[0], failing[-1]
    floor = max((length for length in results if length < first), default=0)
    ceiling = min((length for length in results if length > last), default=last + 1)
    yield f"is {first}", lambda n: n == first
    yield f"differs from {twin}" if twin else f"is not {example}", lambda n: n != example
    yield "is odd", lambda n: n % 2 == 1
    yield "is even", lambda n: n % 2 == 0
    yield f"is above {twin if twin and floor == example else floor}", lambda n: n > floor
    if ceiling == last + 1:
        yield f"is below {twin if twin and ceiling == example else ceiling}", lambda n: n < ceiling
    yield "is not a power of two", lambda n: n.bit_count() > 1
    yield from _periodic_phrases(results, floor)


def _periodic_phrases(results: Mapping[int, bool], floor: int) -> Iterator[Phrase]:
    """Yield the phrases about multiples. `floor` is the greatest length that was tried below all that fail."""
    # A single multiple shows no period.
    periods = [m for m in sorted({*range(2, 9), *results} - {1}) if m and sum(n % m == 0 for n in results) > 1]
    if floor in periods:
        yield f"is above {floor} and not a multiple of it", lambda n: n > floor and n % floor > 0
    for m in periods:
        yield f"is not a multiple of {m}", lambda n, m=m: n % m > 0  # type: ignore[misc]
        yield f"is a multiple of {m}", lambda n, m=m: n % m == 0  # type: ignore[misc]
        yield f"is 1 more than a multiple of {m}", lambda n, m=m: n % m == 1  # type: ignore[misc]
        if sum(n > floor and n % m == 0 for n in results) > 1:
            yield f"is above {floor} and not a multiple of {m}", lambda n, m=m: n > floor and n % m > 0  # type: ignore[misc]
