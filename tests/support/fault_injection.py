"""A fake word-for-word translation model, into which a test can inject one fault.

A predictor, `predict_*(source_words, output_words)`, returns the probabilities of the likely next
words, with EOS as the end of the output. The remaining probability is spread over the vocabulary.
"""

import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import WEIGHTS_FILENAME, BundleCard, Manifest
from dragoman.bundle.tokenizer import Tokenizer
from dragoman.client import LocalClient
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.model import LoadedModel
from support.fake_model import BOS_ID, EOS_ID, PAD_ID, FakeModel

MODEL_NAME = "faulty"
EOS = None
DICTIONARY = {
    "young": "junge",
    "dogs": "Hunde",
    "chase": "jagen",
    "black": "schwarze",
    "cats": "Katzen",
    "across": "durch",
    "green": "frische",
    "fields": "Felder",
    "tired": "matte",
    "farmers": "Bauern",
    "carry": "tragen",
    "heavy": "schwere",
    "baskets": "Kisten",
    "towards": "gegen",
    "small": "kleine",
    "villages": "Orte",
}
SOURCES = [
    "young dogs chase black cats across green fields",
    "tired farmers carry heavy baskets towards small villages",
    "black dogs chase tired farmers across small fields",
]
REFERENCES = [" ".join(DICTIONARY[word] for word in source.split()) for source in SOURCES]
DISTRACTORS = [f"Unsinn{letter}" for letter in "abcdefgh"]
OMITTED_WORDS = {"black", "heavy"}
FAULT_STEP = 4
WORDS = [*DICTIONARY, *DICTIONARY.values(), *DISTRACTORS]
TOKEN_ID_BY_WORD = {word: token_id for token_id, word in enumerate(WORDS, EOS_ID + 1)}
WORD_BY_TOKEN_ID = {token_id: word for word, token_id in TOKEN_ID_BY_WORD.items()}


def _get_correct_word(source_words, output_words):
    step = len(output_words)
    return DICTIONARY.get(source_words[step], EOS) if step < len(source_words) else EOS


def predict_correctly(source_words, output_words):
    return {_get_correct_word(source_words, output_words): 0.95}


def predict_with_omission(source_words, output_words):
    """Ignore OMITTED_WORDS, as if the encoder had lost them."""
    encoded_words = [word for word in source_words if word not in OMITTED_WORDS]
    return predict_correctly(encoded_words, output_words)


def predict_with_early_eos(source_words, output_words):
    """Prefer EOS at FAULT_STEP, but continue correctly if forced to."""
    if len(output_words) == FAULT_STEP:
        return {_get_correct_word(source_words, output_words): 0.01, EOS: 0.98}
    return predict_correctly(source_words, output_words)


def predict_with_repetition(source_words, output_words):
    """Repeat the last two words forever, from FAULT_STEP."""
    if len(output_words) >= FAULT_STEP:
        return {_get_correct_word(source_words, output_words): 0.005, output_words[-2]: 0.99}
    return predict_correctly(source_words, output_words)


def predict_with_search_error(source_words, output_words):
    """Rank six distractors above the correct first word, and give each only poor continuations.

    The correct output is the most probable one, but a narrow beam prunes it at the first step.
    """
    correct_word = _get_correct_word(source_words, output_words)
    step = len(output_words)
    if step == 0:
        return dict.fromkeys(DISTRACTORS[:6], 0.15) | {correct_word: 0.09}
    if output_words[0] in DISTRACTORS and step < FAULT_STEP:
        return dict.fromkeys(DISTRACTORS[2 * step : 2 * step + 2], 0.3) | {correct_word: 0.2}
    return predict_correctly(source_words, output_words)


@cache
def _create_word_tokenizer():
    model = ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.WORD
    model.trainer_spec.eos_id = EOS_ID
    model.normalizer_spec.name = "identity"
    piece_types = ModelProto.SentencePiece
    for piece in "<pad>", "<unk>", "<s>", "</s>":
        piece_type = piece_types.UNKNOWN if piece == "<unk>" else piece_types.CONTROL
        model.pieces.add(piece=piece, type=piece_type)
    for word in WORDS:
        model.pieces.add(piece=f"▁{word}", score=-1)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "pieces.model")
        path.write_bytes(model.SerializeToString())
        return Tokenizer(path)


class FaultyModel(FakeModel):
    """A fake model that follows the predictor `predict_next_word`, with diagonal attention."""

    def __init__(self, predict_next_word, has_attention):
        super().__init__(len(WORDS))
        self.predict_next_word = predict_next_word
        overrides = {
            "has_attention": has_attention,
            "trained_length": 64,
            "length_limit": 64,
            "sha256": {WEIGHTS_FILENAME: "0" * 64},
        }
        manifest = Manifest(**self.model.manifest.model_dump() | overrides)
        card = BundleCard(summary="", terms="")
        tokenizer = _create_word_tokenizer()
        bundle = Bundle(MODEL_NAME, Path(), manifest, card, tokenizer, tokenizer)
        self.model = LoadedModel(bundle, DeviceConfig("cpu", "float32"), self, self)

    def compute_next_log_probabilities(self, source, prefix):
        source_words = [WORD_BY_TOKEN_ID.get(token_id) for token_id in source[:-1]]
        output_words = [WORD_BY_TOKEN_ID.get(token_id) for token_id in prefix]
        probabilities_by_word = self.predict_next_word(source_words, output_words)
        remaining_probability = 1 - sum(probabilities_by_word.values())
        probabilities = np.full(self.vocabulary_size, remaining_probability / self.vocabulary_size)
        probabilities[[PAD_ID, BOS_ID]] = 1e-9
        for word, probability in probabilities_by_word.items():
            probabilities[TOKEN_ID_BY_WORD.get(word, EOS_ID)] += probability
        return np.log(probabilities).astype(np.float32)

    def compute_attention(self, source, prefix):
        return np.eye(len(source), dtype=np.float32)[min(len(prefix), len(source) - 1)]


@contextmanager
def serve_faulty_model(predict_next_word, has_attention, monkeypatch):
    """Yield an in-process client whose only model is a `FaultyModel`."""
    model = FaultyModel(predict_next_word, has_attention).model

    class SingleBundleRegistry:
        names = (MODEL_NAME,)

        def __init__(self, zoo_directory):
            pass

        def get_bundle(self, name):
            return model.bundle

    monkeypatch.setattr(
        "dragoman.pipeline.models.model_manager.BundleRegistry", SingleBundleRegistry
    )
    monkeypatch.setattr(LoadedModel, "load", lambda *_: model)
    with LocalClient(workers=1, default_model=MODEL_NAME) as client:
        yield client
