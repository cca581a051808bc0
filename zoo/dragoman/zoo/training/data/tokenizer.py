"""Trains a joint SentencePiece model for both languages, or loads an existing one."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from random import Random
from typing import Any

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from dragoman.bundle.manifest import TOKENIZER_FILENAME
from dragoman.errors import InvalidArgument
from dragoman.zoo.training.config.recipe import Recipe
from dragoman.zoo.training.data.augmentation import PLACEHOLDERS
from dragoman.zoo.training.data.corpus import CorpusReader
from dragoman.zoo.training.model_lookup import find_model_directory

SentencePieceTokenizer = Any  # A SentencePieceProcessor, whose methods have no type annotations.
# After training on a million sentences, the allocator retains 500 MB.
MAX_TRAINING_SENTENCES = 250_000
# A reused tokenizer is checked on this many pairs from the start of each corpus. At most the
# fraction below of their sources may contain a letter that is not in its vocabulary.
CHECKED_PAIR_COUNT = 5000
MAX_UNCOVERED_SOURCE_FRACTION = 0.05


def load_or_train_tokenizer(recipe: Recipe, corpus_reader: CorpusReader) -> bytes:
    """Return the serialized SentencePiece model that `recipe` specifies.

    Raises:
        InvalidArgument: If training fails, or if the reused model is invalid or lacks letters that
            are common in the sources.
    """
    reused_name = recipe.model.start_from or recipe.tokenizer.reuse
    if not reused_name:
        sentences = _sample_sentences(_iter_sentences(recipe, corpus_reader), recipe.seed)
        return _train_tokenizer(sentences, recipe.tokenizer.pieces)
    path = corpus_reader.directory / reused_name
    if not path.is_file():
        path = find_model_directory(reused_name, corpus_reader.directory) / TOKENIZER_FILENAME
    try:
        tokenizer: SentencePieceTokenizer = SentencePieceProcessor(model_file=str(path))
    except RuntimeError, OSError, ValueError:
        raise InvalidArgument(f"{path} is not a SentencePiece model") from None
    if min(tokenizer.pad_id(), tokenizer.bos_id(), tokenizer.eos_id()) < 0:
        raise InvalidArgument(
            f"{path} lacks a pad, bos or eos piece, as the tokenizers of imported models do"
        )
    _check_letter_coverage(recipe, corpus_reader, tokenizer, reused_name)
    return path.read_bytes()


def _check_letter_coverage(
    recipe: Recipe, corpus_reader: CorpusReader, tokenizer: SentencePieceTokenizer, name: str
) -> None:
    """Raise InvalidArgument if too many sources have letters that `tokenizer` lacks.

    Training would encode those letters with byte fallback, but a server copies the words that
    contain them instead of translating them.
    """
    letters_by_source = [
        set(filter(str.isalpha, source))
        for corpus in recipe.corpora
        for source, _ in islice(corpus_reader.read_pairs(corpus, Counter()), CHECKED_PAIR_COUNT)
    ]
    letter_counts = Counter(chain.from_iterable(letters_by_source))
    unknown_letters = [
        letter
        for letter, _ in letter_counts.most_common()
        if not letter.isascii() and tokenizer.piece_to_id(letter) == tokenizer.unk_id()
    ]
    uncovered_count = sum(not letters.isdisjoint(unknown_letters) for letters in letters_by_source)
    uncovered_fraction = uncovered_count / len(letters_by_source)
    if uncovered_fraction > MAX_UNCOVERED_SOURCE_FRACTION:
        raise InvalidArgument(
            f"the tokenizer of {name} lacks letters that {uncovered_fraction:.0%} of the sources "
            f"have, such as {', '.join(unknown_letters[:3])}; train a new model, with "
            "tokenizer.pieces"
        )


def _iter_sentences(recipe: Recipe, corpus_reader: CorpusReader) -> Iterator[str]:
    for corpus in recipe.corpora:
        for pair in corpus_reader.read_pairs(corpus, skip_counts=Counter()):
            yield from pair


def _sample_sentences(sentences: Iterable[str], seed: int) -> list[str]:
    """Select at most MAX_TRAINING_SENTENCES by reservoir sampling.

    SentencePiece can sample too, but it has only one seed for the whole process.
    """
    rng = Random(seed)
    reservoir: list[str] = []
    for sentence_index, sentence in enumerate(sentences):
        if sentence_index < MAX_TRAINING_SENTENCES:
            reservoir.append(sentence)
            continue
        reservoir_index = rng.randint(0, sentence_index)
        if reservoir_index < MAX_TRAINING_SENTENCES:
            reservoir[reservoir_index] = sentence
    return reservoir


def _train_tokenizer(sentences: list[str], vocabulary_size: int) -> bytes:
    """Train a BPE model like the built-in models': with split digits and byte fallback."""
    model_buffer = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model_buffer,
            model_type="bpe",
            vocab_size=vocabulary_size,
            hard_vocab_limit=False,  # A small corpus gets a smaller vocabulary.
            character_coverage=0.9998,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            user_defined_symbols=PLACEHOLDERS,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2] or error
        raise InvalidArgument(
            f"cannot learn {vocabulary_size} pieces: {cause}", "tokenizer.pieces"
        ) from None
    return model_buffer.getvalue()
