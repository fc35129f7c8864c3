"""The options of a load. `calls` draws the sessions' behaviour from them."""

from dataclasses import dataclass
from pathlib import Path

from omni_duplex.bench.results import BenchError

STEADY, BASIC = "steady", "basic"
MAX_SCRIPT_UNITS = 3600  # the server's limit


@dataclass(frozen=True)
class Load:
    """The defaults are the standard load."""

    name: str = STEADY
    duration_s: int = 120
    chunk_ms: int = 200
    scripted: bool = True
    speaking_share: float = 0.5
    turn_units: int | None = None  # None draws each turn's
    tokens_per_unit: int | None = None  # None draws each unit's
    distinct_voices: bool = False
    camera: bool = False
    audio: Path | None = None
    voice: Path | None = None
    seed: int | None = 0
    call_duration_s: int | None = 600  # None: calls begin with the run and outlast it
    early_stop_share: float = 0.2  # of the turns' first units
    missed_guess_share: float = 0.05  # of the speaking units

    def __post_init__(self) -> None:
        if 1000 % self.chunk_ms:
            raise BenchError("--chunk-ms must divide 1000, so that a chunk ends every unit.")
        for name in "speaking_share", "early_stop_share", "missed_guess_share":
            if not 0 <= getattr(self, name) <= 1:
                raise BenchError(f"--{name.replace('_', '-')} must be from 0 to 1.")
        if (self.call_duration_s or 0) > MAX_SCRIPT_UNITS:
            raise BenchError(f"--call-duration must be at most {MAX_SCRIPT_UNITS}.")

    @property
    def chunks_per_unit(self) -> int:
        return 1000 // self.chunk_ms


LOADS = {
    STEADY: Load(),
    BASIC: Load(
        BASIC,
        turn_units=5,
        tokens_per_unit=4,
        seed=None,
        call_duration_s=None,
        early_stop_share=0,
        missed_guess_share=0,
    ),
}
