"""The SentencePiece tokenizer. A *token* is an integer id, and a *piece* is its string form."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from dragoman.arrays import Int64Array
from dragoman.bundle.manifest import Vocabulary

Span = tuple[int, int]  # The start and the exclusive end, in code points.
REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
SPACE_MARKER = "\N{LOWER ONE EIGHTH BLOCK}"  # Represents a space in a piece.


class Tokenizer:
    """Converts between text and tokens with the SentencePiece model at `path`."""

    def __init__(self, path: Path) -> None:
        self._processor: Any = SentencePieceProcessor(model_proto=path.read_bytes())
        self.unk_id: int = self._processor.unk_id()

    def encode(self, text: str) -> list[int]:
        """Return the tokens of `text`, followed by EOS."""
        tokens: list[int] = self._processor.encode(text, add_eos=True)
        return tokens

    def encode_task_prefix(self, text: str) -> list[int]:
        """Return the tokens of a task prefix, without EOS.

        Unlike a caller's text, a prefix may be a control piece, such as Marian's >>fr<<.
        """
        token = self._processor.piece_to_id(text)
        return [token] if self._processor.is_control(token) else self.encode(text)[:-1]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._processor.decode(tokens)) if tokens else ""

    def convert_ids_to_pieces(self, tokens: Sequence[int]) -> list[str]:
        pieces: list[str] = self._processor.id_to_piece(tokens)
        return pieces

    def compute_encoded_spans(self, text: str) -> list[Span]:
        """Return the span in `text` of each of its tokens, without EOS."""
        encoded = self._processor.encode(text, return_type="offset_mapping")
        return _strip_leading_whitespace(text, encoded["offsets"])

    def compute_decoded_spans(self, tokens: Sequence[int]) -> list[Span]:
        """Return the span of each of `tokens` in `decode(tokens)`."""
        if not tokens:
            return []
        decoded = self._processor.decode(tokens, return_type="offset_mapping")
        return _strip_leading_whitespace(decoded["text"], decoded["offsets"])

    def find_matching_tokens(self, pattern: str) -> Int64Array:
        """Return the sorted tokens in whose text a match of the regular expression starts.

        Each token's text is searched with a NUL before and after it, which `pattern` can use as
        anchors. The NUL before a token counts as part of that token.
        """
        joined_text, token_offsets = self._joined_token_texts
        match_offsets = [match.start() for match in re.finditer(pattern, joined_text)]
        return np.unique(np.searchsorted(token_offsets, match_offsets, side="right") - 1)

    @cached_property
    def whitespace_token_mask(self) -> NDArray[np.bool_]:
        """[vocabulary]: whether each token's text is empty or all whitespace."""
        whitespace_tokens = self.find_matching_tokens(r"\x00\s*(?=\x00)")
        return np.isin(np.arange(self.vocabulary.size), whitespace_tokens)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        processor = self._processor
        tokens = list(range(processor.vocab_size()))
        suppressed_ids = set(compress(tokens, processor.is_control(tokens))) - {processor.eos_id()}
        # Without byte fallback, UNK stays allowed: it is how the model marks text that it has lost.
        if any(processor.is_byte(tokens)):
            suppressed_ids.add(self.unk_id)
        has_bos = processor.bos_id() >= 0
        return Vocabulary(
            size=processor.vocab_size(),
            pad=processor.pad_id(),
            start=processor.bos_id() if has_bos else processor.pad_id(),
            end=processor.eos_id(),
            never_written=tuple(sorted(suppressed_ids)),
        )

    @cached_property
    def _joined_token_texts(self) -> tuple[str, Int64Array]:
        """All the tokens' texts, delimited by NULs, and the offset of the NUL before each."""
        pieces = self.convert_ids_to_pieces(list(range(self._processor.vocab_size())))
        texts = []
        for token, piece in enumerate(pieces):
            if piece.startswith("<"):  # A byte or a special token.
                text = self.decode([token]).replace("\0", REPLACEMENT_CHARACTER)
            else:
                text = piece.replace(SPACE_MARKER, " ")
            texts.append("\0" + text)
        return "".join(texts) + "\0", np.cumsum([0, *map(len, texts[:-1])])


def _strip_leading_whitespace(text: str, spans: list[Span]) -> list[Span]:
    """Trim each span. Of a character's byte tokens, only the last has a non-empty span."""
    return [(end - len(text[start:end].lstrip()), end) for start, end in spans]
