"""Seeded text for a turn-based model. It starts one response, once audio has begun to flow."""

from omni_duplex.core.items import Item, Message, new_id
from omni_duplex.core.settings import ReadAloud, Settings, UserMessage


class Seed:
    def __init__(self, settings: Settings, rate_hz: int) -> None:
        opening = settings.opening
        self.is_owed = opening is not None
        self.to_read = opening if isinstance(opening, ReadAloud) else None
        self.items: tuple[Item, ...] = ()  # they stand before the conversation in every request
        if isinstance(opening, UserMessage):
            self.items = (Message(new_id("item"), "user", opening.text),)
        self._rate_hz = rate_hz
        self._listens_until_sample = settings.duplex.force_listen_count * rate_hz

    def is_due(self, heard_samples: int, force_listen: bool) -> bool:
        if force_listen:  # for the rest of this second
            second_end = heard_samples + -heard_samples % self._rate_hz
            self._listens_until_sample = max(self._listens_until_sample, second_end)
        return self.is_owed and heard_samples > self._listens_until_sample
