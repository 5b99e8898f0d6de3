"""The steps at which a sweep reviews its runs, to stop those that are finished."""

FIRST_SPAN = 24
_SHORTEST_SPAN = 96


def round_ends(steps: int, last_span: int = 0) -> list[int]:
    """The steps at which to review a run: ever more rarely, so that their number grows as the logarithm.

    A round is at most about as long as the run before it, and its length divides the steps that remain: a cell
    that repeats over it would end in that same state. Only the first two rounds, and those cut to make the
    last one `last_span` long, can be exceptions.
    """
    span = _SHORTEST_SPAN
    odd_steps = steps % span
    ends = [FIRST_SPAN, odd_steps if odd_steps >= 2 * FIRST_SPAN else odd_steps + span]
    while (remaining := steps - ends[-1]) > 0:
        if 2 * span <= ends[-1] + 2 * FIRST_SPAN and remaining % (2 * span) == 0:
            span *= 2
        else:
            ends.append(ends[-1] + span)
    before_last = steps - last_span
    earlier = [end for end in ends if end < before_last]
    return sorted({*earlier, before_last or steps, steps})


def last_span(steps: int) -> int:
    """The length of the last round: about an eighth of the run, and a multiple of as many periods as can be."""
    if steps >= 480:
        return 120 * 2 ** max(0, (steps // 960).bit_length() - 1)
    return next((span for span in (24, 12, 4) if 8 * span <= steps), min(steps, 2))
