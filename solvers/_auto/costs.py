"""What each kind of stage is likely to cost, from a sample of the matrix and a device's speeds.

The estimates are good to a factor of about two, and a run that proves one wrong is left. They use
no clock, so a solve takes the same course every time, and on every rank.
"""

import math
from typing import Final, NamedTuple

from sparsekit.kernels.interface import Speeds

from .._systems.sample import Profile

# Iterating has overheads, leaves an error and may fail, so factors that take less are preferred.
OVERHEAD_SECONDS: Final = 0.01
_FEWEST_STEPS: Final = 30
# Jacobi's cost lies between so many times that of crossing the mesh, and so many times the guess.
_JACOBI_LOW, _JACOBI_HIGH = 2.5, 5
# Rows of which the mean is this much of the wrong sign are those of no second-order scalar problem.
_VECTOR_PROBLEM: Final = 0.3
# For each entry, on the one thread that incomplete factors have.
_SERIAL_SECONDS: Final = 2e-9
# Building a hierarchy over several processes takes about so many.
_SET_UP_MESSAGES: Final = 500


class Cost(NamedTuple):
    """Seconds to set a stage up, seconds for a step, and the steps for one right-hand side.

    The whole may prove to be from `low` to `high` times as much.
    """

    set_up: float
    step: float
    steps: float
    low: float = 1
    high: float = 1

    def seconds(self, columns: int) -> float:
        """For one of so many right-hand sides, which bears its share of the set-up."""
        return self.set_up / max(columns, 1) + self.step * self.steps


def jacobi(profile: Profile, speeds: Speeds, one_sign: bool) -> Cost:
    """The guess leans low, since a short trial costs less than a set-up that is not needed.

    Information moves one row's reach in a step, and must cross the mesh a few times, unless the
    diagonal dominates. Systems of equations, waves and saddle points take far longer, but signs and
    units can feign those, if there is a diagonal to scale by. In any order, a mesh is at least as
    far across as a cube.
    """
    steps, across = 4 * profile.n / (1 + profile.bandwidth), math.cbrt(profile.n)
    at_best = Cost(OVERHEAD_SECONDS, _step(profile, speeds), max(steps, 4 * across))
    if not one_sign or _is_wavy(profile):
        steps = max(steps, 60 * across)
    elif profile.wrong_sign > _VECTOR_PROBLEM:
        steps = max(steps, 30 * across)
    if one_sign and profile.row_sum > 0:
        steps = min(steps, 13 / math.sqrt(profile.row_sum))
    guess = at_best._replace(steps=max(steps, _FEWEST_STEPS), high=_JACOBI_HIGH)
    if profile.hollow > 0.5:
        return guess
    return guess._replace(low=min(1, _JACOBI_LOW * at_best.seconds(1) / guess.seconds(1)))


def multigrid(profile: Profile, speeds: Speeds, home: Speeds, hermitian: bool) -> Cost:
    """Each step is some five products, in single precision if `hermitian`, and 100 small calls."""
    set_up = home.hierarchy_seconds + profile.share * profile.entries / home.coarsening_rate
    set_up += _SET_UP_MESSAGES * home.message_seconds
    calls = 100 * max(speeds.call_seconds, speeds.launch_seconds)
    step = (5 if hermitian else 8) * _step(profile, speeds) + calls
    # A constant is the smoothest vector of an M-matrix, and ever less so as signs go wrong.
    steps = 13 * math.exp(6 * min(profile.wrong_sign, 0.5)) * (1 if hermitian else 3)
    steps *= 5 if _is_wavy(profile) else 1
    return Cost(OVERHEAD_SECONDS + set_up, step, steps)


def saddle_point(profile: Profile, speeds: Speeds, home: Speeds, hermitian: bool) -> Cost:
    """The blocks must first be cut out, and a cycle on each gains less than one on the whole."""
    set_up, step, *_ = multigrid(profile, speeds, home, hermitian)
    return Cost(1.5 * set_up, step, 200 if hermitian else 1000)


def incomplete(
    profile: Profile, host: Speeds, fill: float, jacobi_steps: float, indefinite: bool
) -> Cost:
    """Factors of `fill` times the entries. Those of an `indefinite` matrix often do harm."""
    solve = fill * profile.share * profile.entries * _SERIAL_SECONDS
    steps = (min(jacobi_steps, 3000) / (3 * fill) + _FEWEST_STEPS) * (10 if indefinite else 1)
    step = solve + 2 * _step(profile, host)
    return Cost(2 * OVERHEAD_SECONDS + (30 if fill == 1 else 300) * solve, step, steps)


def least_factor_seconds(profile: Profile) -> float:
    """A bound that spares large meshes the search from which factors are estimated."""
    return 0.0 if profile.bandwidth < 32 else 1e-6 * profile.n + 2e-8 * profile.entries


def _is_wavy(profile: Profile) -> bool:
    """Whether rows sum to less than zero, as Helmholtz's equation makes them."""
    return profile.row_sum < -1e-4


def _step(profile: Profile, speeds: Speeds) -> float:
    """One of CG with Jacobi: three messages, and three passes over the matrix and 12 vectors."""
    moved = profile.entries * (profile.value_bytes + 2) + 12 * profile.n * profile.value_bytes
    waits = 3 * (speeds.call_seconds + speeds.message_seconds)
    return waits + profile.share * moved / speeds.bytes_per_second
