"""What each session does in a run: its calls, their voices and their units.

A session's draws depend only on the seed and its index, so a larger or longer run holds a smaller.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count, islice, repeat
from random import Random
from typing import Any

from omni_duplex.bench.duplex.load import MAX_SCRIPT_UNITS, Load
from omni_duplex.bench.results import BenchError

UNIT_CODES = 25
_TURN_UNITS = (2, 10)
_TOKENS_PER_UNIT = (2, 7)
_SHORTEST_VOICE_S, _LONGEST_VOICE_S = 6, 10
# The server prepares a clip once. So the eighth voice is one session's own, and that session's
# calls are short and each bring a new clip: eight voices are in use, and preparation never ends.
_SHARED_VOICES = 7
_NEW_VOICE_CALL_S = 20
_HANDOVER_S = 1  # from a call's last sample to the next call's first


@dataclass(frozen=True)
class Unit:
    """The fields of a unit in the server's script."""

    tokens: int = 0  # with none, it listens
    codes: int = UNIT_CODES
    misses_guess: bool = False
    ends_turn: bool = False


@dataclass(frozen=True)
class Voice:
    pitch_step: int = 0
    duration_s: float = _SHORTEST_VOICE_S  # of the default clip; a given one is used whole
    is_new: bool = False  # to the server, whatever ran on it before


@dataclass(frozen=True)
class Call:
    start_s: int  # in the run
    duration_s: int
    voice: Voice = Voice()
    script: dict[str, Any] | None = None  # as sent
    units: Sequence[Unit] = ()  # what the script makes of each second


def plan_calls(load: Load, session_index: int) -> list[Call]:
    if load.call_duration_s is None:
        return [_whole_run(load, session_index)]
    has_eighth_voice = session_index == _SHARED_VOICES and not (load.voice or load.distinct_voices)
    length_s = load.call_duration_s
    if has_eighth_voice:
        length_s = min(length_s, _NEW_VOICE_CALL_S)
    calls: list[Call] = []
    start_s = 0
    while start_s < load.duration_s:
        random = Random(f"{load.seed} {session_index} {start_s}")
        age_s = 0 if calls else random.randrange(length_s)
        duration_s = min(length_s - age_s, load.duration_s - start_s)
        if has_eighth_voice or load.distinct_voices:
            voice_s = random.uniform(_SHORTEST_VOICE_S, _LONGEST_VOICE_S)
            voice = Voice(session_index, voice_s, is_new=True)
        else:
            voice = Voice() if load.voice else _shared_voice(session_index % _SHARED_VOICES)
        call = Call(start_s, duration_s, voice)
        if load.scripted:
            units = list(islice(_draw_units(load, random), age_s + duration_s))
            script = {"units": [asdict(unit) for unit in units], "history_units": age_s}
            call = replace(call, script=script, units=units[age_s:])
        calls.append(call)
        start_s += duration_s + _HANDOVER_S
    return calls


def duration_for_turns_s(load: Load, turns: int) -> int:
    """How long the first session takes to finish that many."""
    calls = plan_calls(replace(load, duration_s=MAX_SCRIPT_UNITS), 0)
    timed = (each for call in calls for each in zip(count(call.start_s + 1), call.units))
    ends_s = [end_s for end_s, unit in timed if unit.ends_turn]
    if len(ends_s) < turns:
        raise BenchError(
            f"This load scripts {len(ends_s)} turns in {MAX_SCRIPT_UNITS} s, not {turns}. "
            "Give --duration in place of --turns."
        )
    return ends_s[turns - 1]


def _shared_voice(index: int) -> Voice:
    step_s = (_LONGEST_VOICE_S - _SHORTEST_VOICE_S) / (_SHARED_VOICES - 1)
    return Voice(index, _SHORTEST_VOICE_S + index * step_s)


def _draw_units(load: Load, random: Random) -> Iterator[Unit]:
    """Pauses and turns without end. A pause is drawn like a turn, and scaled to the share."""
    if not load.speaking_share:
        yield from repeat(Unit())
    while True:
        pause, turn = (load.turn_units or random.randint(*_TURN_UNITS) for _ in range(2))
        yield from repeat(Unit(), _pause_units(load, pause))
        for index in range(turn):
            stops_early = random.random() < load.early_stop_share and not index
            codes = random.randrange(1, UNIT_CODES)
            yield Unit(
                load.tokens_per_unit or random.randint(*_TOKENS_PER_UNIT),
                codes if stops_early else UNIT_CODES,
                misses_guess=random.random() < load.missed_guess_share,
                ends_turn=index == turn - 1,
            )


def _pause_units(load: Load, turn_units: int) -> int:
    return round(turn_units * (1 - load.speaking_share) / load.speaking_share)


def _whole_run(load: Load, session_index: int) -> Call:
    """Each session starts one unit later in the cycle than the last, so turns are staggered."""
    call = Call(0, load.duration_s, Voice(session_index if load.distinct_voices else 0))
    if not load.scripted:
        return call
    assert load.turn_units and load.tokens_per_unit
    speak_units = load.turn_units if load.speaking_share else 0
    listen_units = _pause_units(load, speak_units) if speak_units else 1
    cycle = listen_units + speak_units
    script = {
        "listen_units": listen_units,
        "speak_units": speak_units,
        "offset_units": session_index % cycle,
        "tokens_per_unit": load.tokens_per_unit,
    }
    places = ((session_index + second) % cycle for second in range(load.duration_s))
    units = [
        Unit(load.tokens_per_unit, ends_turn=place == cycle - 1)
        if place >= listen_units
        else Unit()
        for place in places
    ]
    return replace(call, script=script, units=units)
