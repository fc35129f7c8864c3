"""The Thinker's tokenizer, its control tokens, and the kind of turn event that each token is."""

import json
import string
from collections.abc import Sequence
from itertools import chain, count, islice, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from omni_duplex.core.errors import SetupError
from omni_duplex.core.turns import Kind
from omni_duplex.engine.hub import read_json


class Tokens:
    def __init__(self, tokenizer: Tokenizer, bad_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # Without its added tokens, no spelling of a control token can become one.
        plain = json.loads(tokenizer.to_str()) | {"added_tokens": []}
        self._plain = Tokenizer.from_str(json.dumps(plain))

        self.unit, self.unit_end = self.id("<unit>"), self.id("</unit>")
        self.listen, self.speak = self.id("<|listen|>"), self.id("<|speak|>")
        self.tts_bos, self.turn_eos = self.id("<|tts_bos|>"), self.id("<|turn_eos|>")
        self.chunk_eos = self.id("<|chunk_eos|>")
        self.never_drawn = [*bad_ids, self.chunk_eos, self.id("<|tts_pad|>")]

        added = tokenizer.get_added_tokens_decoder()
        self.special = frozenset(id_ for id_, token in added.items() if token.special)
        self._kinds = dict.fromkeys(self.special, Kind.START) | {
            self.listen: Kind.LISTEN,
            self.chunk_eos: Kind.END_UNIT,
            self.id("<|chunk_tts_eos|>"): Kind.END_UNIT,
            self.turn_eos: Kind.END_TURN,
        }

    def id(self, control: str) -> int:
        found: int | None = self._tokenizer.token_to_id(control)
        if found is None:
            raise SetupError(f"tokenizer.json lacks the token {control}.")
        return found

    def kind(self, token: int) -> Kind:
        return self._kinds.get(token, Kind.CONTENT)

    def encode(self, text: str) -> list[int]:
        """Text as text, whatever it spells."""
        whole = text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair
        ids: list[int] = self._plain.encode(whole, add_special_tokens=False).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=True)
        return text


def read_tokens(folder: Path) -> Tokens:
    path = folder / "tokenizer.json"
    content = json.dumps(read_json(path))
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{path} is not a tokenizer: {error}") from error
    return Tokens(tokenizer, read_json(folder / "tokenizer_config.json").get("bad_token_ids", []))


def make_up_tokens(vocabulary: int) -> Tokens:
    """For random weights: single bytes, then nonsense words, then the control tokens."""
    paired = [
        f"<{slash}{tag}>" for tag in ("unit", "image", "slice", "think") for slash in ("", "/")
    ]
    names = "im_start im_end audio_start audio_end listen speak turn_eos chunk_eos chunk_tts_eos"
    controls = paired + [f"<|{name}|>" for name in [*names.split(), "tts_bos", "tts_pad"]]
    spellings = chain.from_iterable(product(string.ascii_lowercase, repeat=n) for n in count(1))
    words = ("Ġ" + "".join(letters) for letters in spellings)  # Ġ is the byte-level space
    entries = islice(
        chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), vocabulary - len(controls)
    )
    tokenizer = Tokenizer(models.BPE({entry: id_ for id_, entry in enumerate(entries)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    return Tokens(tokenizer, [])
