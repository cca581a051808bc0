"""A fake model that implements the runtime's contract, and whose outputs can be enumerated."""

import tempfile
import threading
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from dragoman.arrays import grow_array
from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import NO_SLOT, Manifest
from dragoman.bundle.tokenizer import Tokenizer
from dragoman.decoding.constraints.constraint_processor import ConstraintProcessor
from dragoman.decoding.params import MAX_OUTPUT_TOKENS, DecodingParams
from dragoman.decoding.search.base import DecodeRequest
from dragoman.decoding.search.forced import ForcedDecodingParams
from dragoman.engine.config import EngineConfig
from dragoman.engine.engine import Engine
from dragoman.engine.job import Job
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.model import LoadedModel

PAD_ID = 0
UNKNOWN_ID = 1
BOS_ID = 2
EOS_ID = 3
FIRST_WORD_ID = 4
# With these pieces a text has several tokenizations, and a word can end in several tokens.
AMBIGUOUS_PIECES = ["▁a", "b", "▁b", ".", "▁ab", "a", "▁", "b.a"]
LOGIT_STANDARD_DEVIATION = 1.5
TIMEOUT_SECONDS = 60  # Only keeps a failing test from hanging.


class FakeModel:
    """A model whose distribution is a pseudorandom function of the whole source and prefix.

    It is its own `Executor` and `ExecutionContext`. It reads the source and the
    prefix back from the state cache, so a wrong slot gives a wrong output.

    Attributes:
        model: The LoadedModel to submit jobs for.
        word_ids: The ids of the tokens that are not special.
        step_row_counts: The row count of each decoder step so far.
        step_started: Set when a decoder step starts.
        step_allowed: Clear it to block the worker inside the next decoder step.
        injected_error: If set, every decoder step raises it.
    """

    def __init__(self, word_count=3, name="fake", is_recurrent=True):
        self.tokenizer = _create_tokenizer(word_count)
        self.input_names = {"parents"} if is_recurrent else set()
        self.packs_sources = False
        self.vocabulary_size = FIRST_WORD_ID + word_count
        self.word_ids = range(FIRST_WORD_ID, self.vocabulary_size)
        self.step_row_counts = []
        self.step_started = threading.Event()
        self.step_allowed = threading.Event()
        self.step_allowed.set()
        self.injected_error = None
        manifest = _create_manifest(self.vocabulary_size)
        bundle = Bundle(name, Path(), manifest, None, self.tokenizer, self.tokenizer)
        self.model = LoadedModel(bundle, DeviceConfig("cpu", "float32"), self, self)

    def compute_next_log_probabilities(self, source, prefix):
        """Return the [vocabulary_size] log-probabilities of the token after `prefix`."""
        return _draw_log_probabilities(tuple(source), tuple(prefix), self.vocabulary_size)

    def compute_attention(self, source, prefix):
        return compute_attention(source, prefix)

    def compute_log_probability(self, source, tokens):
        """Return the log-probability of `tokens` followed by the end token."""
        return sum(
            float(self.compute_next_log_probabilities(source, tokens[:position])[token])
            for position, token in enumerate([*tokens, EOS_ID])
        )

    def enumerate_outputs(self, min_length, max_length):
        """List every token sequence with a length from `min_length` to `max_length`."""
        return [
            list(tokens)
            for length in range(min_length, max_length + 1)
            for tokens in product(self.word_ids, repeat=length)
        ]

    def create_job(self, sources, request_options=None, **decoding_fields):
        """Return a job with a sequence for each of `sources`.

        Args:
            sources: Lists of token ids.
            request_options: Further fields of each DecodeRequest, such as `with_alignment`.
            decoding_fields: The fields of DecodingParams.
        """
        decoding = DecodingParams(**decoding_fields)
        search_params = decoding.search_params
        constraint_processor = None
        if decoding.constraints:
            constraint_processor = ConstraintProcessor(
                decoding.constraints, self.tokenizer, search_params
            )
        requests = [
            DecodeRequest(
                source_tokens=source,
                search_params=search_params,
                min_length=decoding.min_length,
                max_length=decoding.compute_max_length(len(source)),
                constraint_processor=constraint_processor,
                mbr_params=decoding.mbr,
                **(request_options or {}),
            )
            for source in sources
        ]
        return Job(self.model, requests)

    def create_scoring_job(self, source, outputs):
        """Return a job that scores each of `outputs` by forced decoding."""
        request = DecodeRequest(
            source_tokens=source,
            search_params=ForcedDecodingParams(outputs, self.model.is_recurrent),
            min_length=0,
            max_length=MAX_OUTPUT_TOKENS,
            with_token_scores=True,
        )
        return Job(self.model, [request])

    # The runtime calls the methods below.

    def create_context(self):
        return self

    def invalidate(self):
        pass

    def allocate_cache(self, slot_count, width, existing_cache):
        if existing_cache is None:
            return np.zeros((slot_count, width), np.int64)
        return grow_array(existing_cache, slot_count)

    def run(self, inputs, caches, output_names):
        """Run the encoder if `inputs` has a source, and else one decoder step."""
        source_cache = caches["state.source"][:, 0]
        prefix_cache = caches["state.prefix"][:, 0]
        if "source" in inputs:
            source_cache[inputs["source_slots"]] = inputs["source"]
            return {}
        self.step_started.set()
        self.step_allowed.wait()
        if self.injected_error:
            raise self.injected_error
        self.step_row_counts.append(len(inputs["tokens"]))
        prefix_cache[inputs["slots"]] = inputs["tokens"]
        sources = [_read_tokens(source_cache, slots) for slots in inputs["source_slots"]]
        # Each prefix starts with BOS_ID.
        prefixes = [_read_tokens(prefix_cache, slots)[1:] for slots in inputs["prefix_slots"]]
        rows = list(zip(sources, prefixes, strict=True))
        log_probabilities = [self.compute_next_log_probabilities(*row) for row in rows]
        outputs = {"log_probabilities": np.stack(log_probabilities)}
        if "attention" in output_names:
            outputs["attention"] = np.zeros(inputs["source_slots"].shape, np.float32)
            for weights, (source, prefix) in zip(outputs["attention"], rows, strict=True):
                weights[: len(source)] = self.compute_attention(source, prefix)
        return outputs


def compute_attention(source, prefix):
    """Return the [len(source)] attention weights of the step after `prefix`."""
    generator = np.random.default_rng([*source, 1, *prefix])
    return generator.dirichlet([0.5] * len(source)).astype(np.float32)


def start_engine(
    worker_count=1,
    max_batch_rows=16,
    max_queued_sequences=1000,
    max_state_bytes=1 << 30,
    max_request_expansions=1 << 40,
    **config_fields,
):
    """Return a running engine, which the caller must close. See EngineConfig for the arguments."""
    config = EngineConfig(
        worker_count=worker_count,
        max_batch_rows=max_batch_rows,
        max_queued_sequences=max_queued_sequences,
        max_state_bytes=max_state_bytes,
        max_request_expansions=max_request_expansions,
        **config_fields,
    )
    return Engine(config)


def run_job(engine, job):
    """Submit `job`, and return its DecodeResults."""
    engine.submit(job)
    return job.future.result(TIMEOUT_SECONDS)


def decode_hypotheses(engine, job):
    """Submit `job`, and return the hypotheses of each of its sequences."""
    return [result.hypotheses for result in run_job(engine, job)]


@cache
def _create_tokenizer(word_count):
    proto = ModelProto()
    proto.trainer_spec.model_type = proto.trainer_spec.UNIGRAM
    proto.normalizer_spec.name = "identity"
    piece_types = ModelProto.SentencePiece
    for piece in "<pad>", "<unk>", "<s>", "</s>":
        piece_type = piece_types.UNKNOWN if piece == "<unk>" else piece_types.CONTROL
        proto.pieces.add(piece=piece, type=piece_type)
    word_pieces = AMBIGUOUS_PIECES + [f"▁w{index}" for index in range(word_count)]
    for piece in word_pieces[:word_count]:
        proto.pieces.add(piece=piece, score=-1)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "tokenizer.model")
        path.write_bytes(proto.SerializeToString())
        return Tokenizer(path)


def _create_manifest(vocabulary_size):
    return Manifest(
        format_version=1,
        architecture="fake",
        hyperparameters={},
        parameters=1,
        languages=[{"source": "en", "target": "de"}],
        vocabulary={
            "size": vocabulary_size,
            "pad": PAD_ID,
            "start": BOS_ID,
            "end": EOS_ID,
            "never_written": (PAD_ID, UNKNOWN_ID, BOS_ID),
        },
        trained_length=8,
        length_limit=16,
        pools=[{"name": name, "kind": name, "width": 1} for name in ("source", "prefix")],
        has_attention=True,
        sha256={},
    )


@cache
def _draw_log_probabilities(source, prefix, vocabulary_size):
    generator = np.random.default_rng([*source, 0, *prefix])
    logits = LOGIT_STANDARD_DEVIATION * generator.normal(size=vocabulary_size)
    return (logits - np.logaddexp.reduce(logits)).astype(np.float32)


def _read_tokens(cache_array, slots):
    return cache_array[slots[slots != NO_SLOT]].tolist()
