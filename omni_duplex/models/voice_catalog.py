"""The names and languages of a model's voices, and which of them a request means."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Voiced
from omni_duplex.core.settings import Voice

DEFAULT_ALIAS = "default"
OPENAI_VOICES = (  # clients send these whatever the server is
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_ALIASES = (  # with the names that only Live has
    *OPENAI_VOICES,
    *("beacon", "bossa", "cinder", "delta", "gleam", "meridian"),
    *("quartz", "ripple", "shida", "stone", "tempo", "vesper", "willow"),
)
_NAMED_CODES = """
    albanian:sq arabic:ar armenian:hy basque:eu bengali:bn bulgarian:bg catalan:ca chinese:zh
    croatian:hr czech:cs danish:da dutch:nl english:en estonian:et farsi:fa finnish:fi french:fr
    georgian:ka german:de greek:el hebrew:he hindi:hi hungarian:hu icelandic:is indonesian:id
    italian:it japanese:ja kazakh:kk korean:ko kurdish:ku latvian:lv lithuanian:lt luxembourgish:lb
    malayalam:ml mandarin:zh marathi:mr nepali:ne norwegian:no persian:fa polish:pl portuguese:pt
    romanian:ro russian:ru serbian:sr slovak:sk slovenian:sl spanish:es swahili:sw swedish:sv
    tamil:ta telugu:te thai:th turkish:tr ukrainian:uk urdu:ur vietnamese:vi welsh:cy cmn:zh nb:no
"""
_CODES = dict(pair.split(":") for pair in _NAMED_CODES.split())


def _subtags(language: str) -> list[str]:
    """The ISO 639 code, and then any script and region. `language` is a tag or an English name."""
    first, *rest = language.strip().lower().replace("_", "-").split("-")
    return [_CODES.get(first, first), *rest]


def language_code(language: str) -> str:
    return _subtags(language)[0]


@dataclass(frozen=True)
class VoiceCatalog:
    languages: Mapping[str, str | None]  # by voice, the default first: BCP-47, or None if unstated
    unserved: Mapping[str, str] = field(default_factory=dict)  # start of a name -> why it is not
    takes_any_name: bool = False  # a speech request's own fields make the voice, not its name
    file_suffix: str = ""  # which a name may end in, since other servers name a voice by its file

    @cached_property
    def by_language(self) -> Mapping[str | None, list[str]]:
        """The voices of each ISO 639 code, the default's first."""
        groups: dict[str | None, list[str]] = {}
        for name, tag in self.languages.items():
            groups.setdefault(tag and _subtags(tag)[0], []).append(name)
        return groups

    def knows(self, name: str) -> bool:
        """Whether `choose` takes this name."""
        return name.lower().removesuffix(self.file_suffix) in self._lower_names

    @cached_property
    def _lower_names(self) -> frozenset[str]:
        return frozenset(map(str.lower, (*self.languages, DEFAULT_ALIAS, *_ALIASES)))

    def choose(self, asked: Voice, language: str | None = None, param: str = "voice") -> Voice:
        """`asked` with the name of one of these voices. An unknown name is `Refused`."""
        asked = replace(asked, language=language)
        name = DEFAULT_ALIAS if asked.name is None else asked.name
        if name in self.languages and asked.name:
            return asked
        alias = name.lower().removesuffix(self.file_suffix)
        if asked.name and (known := [each for each in self.languages if each.lower() == alias]):
            return replace(asked, name=known[0])
        if alias != DEFAULT_ALIAS and alias not in _ALIASES:
            raise self.refusal(name, param)
        if language and self._speakers(language):
            return replace(asked, name=self.stand_in(alias, language))
        if alias == DEFAULT_ALIAS or len(self.languages) < 2:
            return replace(asked, name=None)
        chosen, default = self.stand_in(alias), self.stand_in(None)
        return replace(asked, name=None if chosen == default else chosen, alias=alias)

    def stand_in(self, alias: str | None, language: str | None = None) -> str | None:
        """The voice for one of OpenAI's names, or else the first, in a language or the default's.

        A name gets its namesake. The others share out the rest in order, so that they differ.
        """
        voices = self._speakers(language) if language else next(iter(self.by_language.values()), [])
        if alias not in _ALIASES or not voices:
            return next(iter(voices), None)
        namesakes = {
            name: voice
            for name in _ALIASES
            for voice in reversed(voices)
            if voice.endswith(f"_{name}")
        }
        others = [name for name in _ALIASES if name not in namesakes]
        spare = sorted(voices, key=lambda voice: voice in namesakes.values())
        return namesakes.get(alias) or spare[others.index(alias) % len(spare)]

    def unmet_language(self, chosen: Voice, language: str | None) -> str | None:
        """What to tell a client whose language no voice speaks."""
        if not language or _subtags(language)[0] in ("", "auto") or self._speakers(language):
            return None
        name = chosen.name or next(iter(self.languages), DEFAULT_ALIAS)
        if self.languages.get(name) is None:  # for all that is known, it does speak it
            return None
        return f"No voice here speaks {language[:80]!r}, so the voice is {name}."

    def refusal(self, name: str, param: str = "voice") -> Refused:
        known = ", ".join(list(self.languages)[:8])
        message = f"Unknown voice {name[:80]!r}. Use one of OpenAI's voice names, or: {known}."
        for start, reason in self.unserved.items():
            if name.lower().startswith(start):
                message = f"The voice {name[:80]!r} is not served: {reason}."
        return Refused("invalid_value", message, param)

    def _speakers(self, language: str) -> list[str]:
        """Those of its region, if it names one that has any."""
        code, *rest = _subtags(language)
        voices, region = self.by_language.get(code, []), set(rest)
        local = [v for v in voices if region.intersection(_subtags(self.languages[v] or "")[1:])]
        return local or voices


@runtime_checkable
class _Catalogued(Protocol):
    catalog: VoiceCatalog


def catalog_of(facet: Voiced | None) -> VoiceCatalog:
    """A facet states its voices' languages, if it knows them, in an attribute `catalog`."""
    if isinstance(facet, _Catalogued):
        return facet.catalog
    return VoiceCatalog(dict.fromkeys(facet.voices if facet else ()))
