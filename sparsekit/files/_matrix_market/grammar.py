"""Proof that a block of entries is plain enough for SciPy's parser.

That parser takes the longest number it can find and ignores the rest of the line, so `1.5D+02`
and `1,5` come back as 1.5 and 1. A finite automaton here accepts only lines on which nothing
would be ignored, several times faster than they can be parsed.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsekit.kernels.cpu.jit import inlined
from sparsekit.kernels.cpu.pool import parallel, task_count
from sparsekit.kernels.cpu.simd import raw
from sparsekit.kernels.cpu.team import fork

_DIGITS, _BLANKS = b"0123456789", b" \t"
_NEWLINE = ord("\n")
_REJECTED, _LINE_START = 0, 1  # the automaton never leaves the first


def is_plain(text: bytes, kinds: tuple[str, ...]) -> bool:
    """Whether each line of `text` is blank or holds one number of each of `kinds`, and no more.

    The kinds are "unsigned", "signed" and "real".
    """
    if not text.endswith(b"\n"):
        return False
    verdicts = np.empty(task_count(len(text) // 8), bool)
    _check_parts(len(verdicts), np.frombuffer(text, np.uint8), _automaton(kinds), verdicts)
    return bool(verdicts.all())


@cache
def _automaton(kinds: tuple[str, ...]) -> NDArray[np.uint16]:
    """The transitions, flattened: ``table[256 * state + byte]`` is 256 times the next state."""
    rows = [np.full(256, _REJECTED, np.uint16) for _ in range(2)]

    def link(sources: list[int], characters: bytes, target: int) -> int:
        for source in sources:
            rows[source][list(characters)] = target
        return target

    def after(sources: list[int], characters: bytes, *, repeated: bool = False) -> int:
        rows.append(np.full(256, _REJECTED, np.uint16))
        state = len(rows) - 1
        return link([*sources, state] if repeated else sources, characters, state)

    def number(starts: list[int], kind: str) -> list[int]:
        """Add the states of one number, and return those in which it may end."""
        if kind != "unsigned":
            starts = [*starts, after(starts, b"-")]
        whole = after(starts, _DIGITS, repeated=True)
        if kind != "real":
            return [whole]
        fraction = after([after(starts, b".")], _DIGITS, repeated=True)
        link([whole], b".", fraction)
        letter = after([whole, fraction], b"eE")
        exponent = after([letter, after([letter], b"+-")], _DIGITS, repeated=True)
        return [whole, fraction, exponent]

    starts = blank = [link([_LINE_START], _BLANKS, _LINE_START)]
    for kind in kinds:
        ends = number(starts, kind)
        starts = [after(ends, _BLANKS, repeated=True)]
    ends += starts + blank
    link([*ends, after(ends, b"\r")], b"\n", _LINE_START)
    return np.concatenate(rows) * np.uint16(256)


@inlined
def _line_start(text: NDArray[np.uint8], at: int) -> int:
    while at > 0 and text[at - 1] != _NEWLINE:
        at -= 1
    return at


@inlined
def _accepts(text: NDArray[np.uint8], table: NDArray[np.uint16]) -> bool:
    """Each step waits for the look-up before it, so six parts of the text advance together."""
    step = len(text) // 6
    i, j, k = _line_start(text, step), _line_start(text, 2 * step), _line_start(text, 3 * step)
    m, n = _line_start(text, 4 * step), _line_start(text, 5 * step)
    parts = text[:i], text[i:j], text[j:k], text[k:m], text[m:n], text[n:]
    shared = min(i, j - i, k - j, m - k, n - m, len(text) - n)

    a = b = c = d = e = f = np.uint16(256 * _LINE_START)
    letters, moves = raw(text), raw(table)
    for at in range(shared):
        a, b = moves[a + letters[at]], moves[b + letters[i + at]]
        c, d = moves[c + letters[j + at]], moves[d + letters[k + at]]
        e, f = moves[e + letters[m + at]], moves[f + letters[n + at]]
    for part, state in enumerate((a, b, c, d, e, f)):
        for byte in parts[part][shared:]:
            state = table[state + byte]
        if state == _REJECTED:
            return False
    return True


@parallel
def _check_parts(work: Any, text: Any, table: Any, verdicts: Any) -> None:
    task, tasks = fork(work)
    start = _line_start(text, len(text) * task // tasks)
    stop = _line_start(text, len(text) * (task + 1) // tasks)
    verdicts[task] = _accepts(text[start:stop], table)
