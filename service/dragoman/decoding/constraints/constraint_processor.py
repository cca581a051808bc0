"""The logits processor for a request's constraints: prefix, phrases and repetition.

Each constraint is a stateless function from a prefix to the scores of the next token, so they
compose with each other and with every search strategy.
Two constraints depend on the strategy: required phrases divide the beam, and banned phrases are
masked more strictly if the search keeps no alternatives.
"""

import re
from functools import lru_cache

import numpy as np

from dragoman.arrays import Float32Array, Int64Array
from dragoman.bundle.tokenizer import REPLACEMENT_CHARACTER, Tokenizer
from dragoman.decoding.constraints.phrases import (
    TOKEN_START_PATTERN,
    WORD_BOUNDARY_PATTERN,
    BannedPhraseIndex,
    PhraseMatcher,
)
from dragoman.decoding.constraints.repetition import RepetitionRule
from dragoman.decoding.params import BeamParams, ConstraintParams, ExactParams, SearchParams
from dragoman.errors import InvalidArgument

# Subtracted from the score of a prefix that has no allowed continuation. The prefix continues, so
# that every search returns a result, but it ranks below every prefix that violates nothing.
CONSTRAINT_VIOLATION_PENALTY = 1e6
# Subtracted from the score of a beam hypothesis whose top next token is banned. It has usually
# emitted the banned word by then, and could only turn that into another word by appending letters.
BANNED_TOP_TOKEN_PENALTY = 10
CONSTRAINTS_FIELD = "decoding.constraints"


class ConstraintProcessor:
    """Applies one ConstraintParams. It keeps no per-sequence state, so sequences can share it.

    Raises:
        InvalidArgument: If the tokenizer cannot represent the prefix or a required phrase, or if
            one of those contains a banned phrase.
    """

    def __init__(
        self, constraints: ConstraintParams, tokenizer: Tokenizer, search_params: SearchParams
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_id = tokenizer.vocabulary.end

        self._prefix_text = " ".join(constraints.prefix.split())
        self._prefix_tokens = tokenizer.encode(self._prefix_text)[:-1]
        self._prefix_ends_word = bool(self._prefix_tokens) and constraints.prefix[-1].isspace()
        self.repetition_rule = RepetitionRule(
            ngram_size=constraints.no_repeat_ngram_size,
            penalty=constraints.repetition_penalty,
            start_position=len(self._prefix_tokens),
        )

        self.required_phrases = [PhraseMatcher(text, tokenizer) for text in constraints.required]
        self._banned_phrases = [PhraseMatcher(text, tokenizer) for text in constraints.banned]
        has_multiple_hypotheses_per_group = (
            isinstance(search_params, BeamParams) and search_params.size > search_params.groups
        )
        keeps_alternatives = has_multiple_hypotheses_per_group or isinstance(
            search_params, ExactParams
        )
        self._banned_index = BannedPhraseIndex(
            self._banned_phrases, tokenizer, is_strict=not keeps_alternatives
        )
        self._banned_top_token_penalty = (
            BANNED_TOP_TOKEN_PENALTY if has_multiple_hypotheses_per_group else 0
        )

        # The tokens that end the previous word, and the subset that start with a space.
        self._boundary_tokens = _find_tokens_or_eos(tokenizer, WORD_BOUNDARY_PATTERN)
        self._space_tokens = _find_tokens_or_eos(tokenizer, " ")
        self._check_representable()
        self._check_no_contradiction()

    @property
    def has_text_constraints(self) -> bool:
        return bool(self._prefix_tokens or self.required_phrases or self._banned_phrases)

    @property
    def required_token_count(self) -> int:
        """The total number of tokens in the prefix and the required phrases."""
        phrase_token_count = sum(len(phrase.tokens) for phrase in self.required_phrases)
        return len(self._prefix_tokens) + phrase_token_count

    @property
    def min_output_tokens(self) -> int:
        """A lower bound on the output length. Phrases may overlap each other and the prefix."""
        phrase_lengths = [len(phrase.tokens) for phrase in self.required_phrases]
        return max([len(self._prefix_tokens), *phrase_lengths])

    def apply_text_constraints(self, tokens: list[int], scores: Float32Array) -> None:
        """Apply the prefix and the phrases to the scores of the token that follows `tokens`.

        Args:
            tokens: The output so far, without BOS.
            scores: [vocabulary]. The scores under `repetition_rule`, which are modified in place.
        """
        if len(tokens) < len(self._prefix_tokens):
            _mask_all_except(self._prefix_tokens[len(tokens)], scores)
        else:
            if self._prefix_ends_word and len(tokens) == len(self._prefix_tokens):
                _mask_all_except(self._space_tokens, scores)
            if self._banned_phrases or self.required_phrases:
                text = self._tokenizer.decode(tokens)
                if self._banned_phrases:
                    self._mask_banned_tokens(tokens, text, scores)
                if not all(phrase.occurs_in(text) for phrase in self.required_phrases):
                    scores[self._eos_id] = -np.inf

    def count_matched_tokens(self, tokens: list[int]) -> int:
        """Count the tokens of the required phrases in `tokens`, and of the longest partial one."""
        text = self._tokenizer.decode(tokens)
        complete_count = 0
        partial_count = 0
        for phrase in self.required_phrases:
            if phrase.occurs_in(text):
                complete_count += len(phrase.tokens)
            else:
                partial_count = max(partial_count, phrase.count_partial_match_tokens(tokens))
        return complete_count + partial_count

    def find_advancing_tokens(self, tokens: list[int], scores: Float32Array) -> list[int]:
        """Return the best token that ends a word, and the next token of each unmet phrase."""
        text = self._tokenizer.decode(tokens)
        best_boundary_token = int(self._boundary_tokens[scores[self._boundary_tokens].argmax()])
        phrase_tokens = [
            phrase.tokens[phrase.count_partial_match_tokens(tokens)]
            for phrase in self.required_phrases
            if not phrase.occurs_in(text)
        ]
        return [best_boundary_token, *phrase_tokens]

    def find_unmet_constraints(self, tokens: list[int]) -> list[str]:
        """Return the names of the constraints that the finished output `tokens` violates.

        The check uses only the output, and is independent of the search that produced it.
        """
        text = self._tokenizer.decode(tokens)
        names = []
        prefix = f"{self._prefix_text} " if self._prefix_ends_word else self._prefix_text
        if not f"{text} ".startswith(prefix):
            names.append("prefix")
        for index, phrase in enumerate(self.required_phrases):
            if not phrase.occurs_in(text):
                names.append(f"required[{index}]")
        for index, phrase in enumerate(self._banned_phrases):
            if phrase.occurs_in(text):
                names.append(f"banned[{index}]")
        ngram_size = self.repetition_rule.ngram_size
        if ngram_size and _has_repeated_ngram(tokens, ngram_size):
            names.append("no_repeat_ngram_size")
        return names

    def _mask_banned_tokens(self, tokens: list[int], text: str, scores: Float32Array) -> None:
        top_token = scores.argmax()
        for completing_tokens in self._banned_index.find_completing_tokens(text):
            scores[completing_tokens] = -np.inf
        # `text` ends in an incomplete UTF-8 sequence. The byte token that completes it has no text
        # of its own, so the index cannot find it.
        if text.endswith(REPLACEMENT_CHARACTER):
            for phrase in self._banned_phrases:
                if phrase.occurs_in(self._tokenizer.decode(tokens + phrase.tokens[-1:])):
                    scores[phrase.tokens[-1:]] = -np.inf
        if scores[top_token] == -np.inf:
            scores -= self._banned_top_token_penalty

    def _check_representable(self) -> None:
        encoded_texts = {"prefix": (self._prefix_text, self._prefix_tokens)}
        for index, phrase in enumerate(self.required_phrases):
            encoded_texts[f"required[{index}]"] = (phrase.text, phrase.tokens)
        for name, (text, tokens) in encoded_texts.items():
            if self._tokenizer.decode(tokens) != text:
                raise InvalidArgument(
                    f"{name} has a character that is not in the model's vocabulary",
                    CONSTRAINTS_FIELD,
                )

    def _check_no_contradiction(self) -> None:
        prefix = self._prefix_text
        if not self._prefix_ends_word:  # Its last word may still be extended into another.
            prefix = re.sub(r"\b\w+$", "", prefix)
        required_texts = {"prefix": prefix}
        for index, phrase in enumerate(self.required_phrases):
            required_texts[f"required[{index}]"] = phrase.text
        for index, phrase in enumerate(self._banned_phrases):
            for name, text in required_texts.items():
                if phrase.occurs_in(text):
                    raise InvalidArgument(f"{name} contains banned[{index}]", CONSTRAINTS_FIELD)


def unmask_fully_masked_rows(
    log_probabilities: Float32Array, scores: Float32Array, eos_id: int
) -> None:
    """Where a row of `scores` allows no token, allow each with CONSTRAINT_VIOLATION_PENALTY."""
    # Testing EOS first usually avoids a pass over the vocabulary.
    for row in np.flatnonzero(scores[:, eos_id] == -np.inf):
        if scores[row].max() == -np.inf:
            scores[row] = log_probabilities[row] - CONSTRAINT_VIOLATION_PENALTY


@lru_cache(maxsize=32)
def _find_tokens_or_eos(tokenizer: Tokenizer, start_pattern: str) -> Int64Array:
    """Return the tokens whose text starts with a match of `start_pattern`, followed by EOS."""
    tokens = tokenizer.find_matching_tokens(TOKEN_START_PATTERN + start_pattern)
    return np.append(tokens, tokenizer.vocabulary.end)


def _mask_all_except(allowed_tokens: int | Int64Array, scores: Float32Array) -> None:
    allowed_scores = scores[allowed_tokens]
    scores[:] = -np.inf
    scores[allowed_tokens] = allowed_scores


def _has_repeated_ngram(tokens: list[int], size: int) -> bool:
    ngrams = [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
    return len(set(ngrams)) < len(ngrams)
