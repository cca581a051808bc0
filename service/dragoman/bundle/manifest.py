"""The bundle format: its filenames, its graphs' tensor names, and its manifest and card schemas.

The field names of the pydantic models are the keys of manifest.json and card.toml in released
bundles, and ListModels copies them to the proto by name. Do not rename them.
"""

import json
import re
from typing import Annotated, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, model_validator

FORMAT_VERSION: Final = 1

MANIFEST_FILENAME = "manifest.json"
CARD_FILENAME = "card.toml"
TOKENIZER_FILENAME = "pieces.model"
WEIGHTS_FILENAME = "weights.safetensors"
ENCODE_GRAPH_FILENAME = "encode.onnx"
STEP_GRAPH_FILENAME = "step.onnx"
# Present if sources are segmented differently from targets. The token ids are the same.
SOURCE_TOKENIZER_FILENAME = "source_pieces.model"
SHORTLIST_PROJECTION_FILENAME = "screen.safetensors"
LEXICON_FILENAME = "lexicon.json"
ENSEMBLE_FILENAME = "ensemble.toml"  # The only file of an ensemble.
# The card is not hashed, so that it can be edited after export.
REQUIRED_HASHED_FILENAMES = (
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
    ENCODE_GRAPH_FILENAME,
    STEP_GRAPH_FILENAME,
)
OPTIONAL_HASHED_FILENAMES = (
    SOURCE_TOKENIZER_FILENAME,
    SHORTLIST_PROJECTION_FILENAME,
    LEXICON_FILENAME,
)
# These two distinguish a training run's directory from a bundle's.
CHECKPOINT_FILENAME = "checkpoint.pt"
RUN_METADATA_FILENAME = "model.json"

# The ONNX domain of the graphs' local functions.
CUSTOM_OP_DOMAIN = "dragoman"
# A graph reads a state cache tensor as "state.NAME" and, if it writes to it, returns it as
# "next.NAME".
CACHE_INPUT_PREFIX = "state."
CACHE_OUTPUT_PREFIX = "next."
# The step graph's other outputs.
LOG_PROBABILITIES_OUTPUT = "log_probabilities"  # [rows, vocabulary]
ATTENTION_OUTPUT = "attention"  # [rows, source tokens], if the model has attention.
FEATURES_OUTPUT = "features"  # [rows, width]: the input of the output layer.
# A compiled variant returns these two instead of LOG_PROBABILITIES_OUTPUT. Each row has EOS first,
# and then the most probable other tokens that are not suppressed.
SHORTLIST_LOG_PROBABILITIES_OUTPUT = "shortlist"  # Their log-probabilities.
SHORTLIST_TOKENS_OUTPUT = "shortlist_tokens"  # Their ids.
# Slot 0 of every state cache tensor is never allocated. Lists of slots are padded with it.
NO_SLOT = 0
MAX_SEQUENCE_TOKENS = 512  # Applies to both sources and outputs.

LANGUAGE_TAG_PATTERN = r"^[a-z]{2,3}(_[A-Za-z0-9]{2,8})*$"
TASK_NAME_PATTERN = r"^[a-z][a-z0-9_]{0,63}$"

Hyperparameters = dict[str, bool | int | float | str]


class StrictSchema(BaseModel):
    """The base class for a stored file's contents: immutable, and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class CacheSpec(StrictSchema):
    """Describes a state cache tensor (KV cache or RNN state): [slots, width], shared by a batch.

    A "source" cache has one slot per source token, which the encoder writes once and all the
    sequence's hypotheses read. A "prefix" cache has one slot per target prefix, which is written
    by the step that extends that prefix and read by its descendants.
    """

    name: str
    kind: Literal["source", "prefix"]
    width: PositiveInt


class Vocabulary(StrictSchema):
    """The vocabulary's size and special token ids.

    Attributes:
        pad: The padding id.
        start: The BOS id, which is the decoder's first input.
        end: The EOS id.
        never_written: The suppressed ids, which no search may emit: padding, BOS, and other
            tokens that represent no text.
    """

    size: PositiveInt
    pad: int
    start: int
    end: int
    never_written: tuple[int, ...]

    @model_validator(mode="after")
    def _check_special_ids(self) -> Self:
        special_ids = (self.pad, self.start, self.end, *self.never_written)
        if not all(0 <= token < self.size for token in special_ids):
            raise ValueError(f"special ids must be from 0 to {self.size - 1}")
        return self


def _check_language_tag(tag: str) -> str:
    if not re.fullmatch(LANGUAGE_TAG_PATTERN, tag):
        raise ValueError("must be a language code, such as en or pt_BR")
    return tag


LanguageTag = Annotated[str, AfterValidator(_check_language_tag)]
TaskName = Annotated[str, Field(pattern=TASK_NAME_PATTERN)]


class LanguagePair(StrictSchema):
    """A translation direction. `prefix` is prepended to a source to select it in the model."""

    source: LanguageTag
    target: LanguageTag
    prefix: str = ""

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"


UNDETERMINED_PAIR = LanguagePair(source="und", target="und")


class Manifest(StrictSchema):
    """The contents of manifest.json.

    Attributes:
        parameters: The number of model parameters.
        languages: The supported translation directions. The first is the default.
        tasks: The source prefix that selects each task other than translation, by task name.
        trained_length: In tokens. A longer source gets a quality flag.
        length_limit: In tokens. A longer source is rejected.
        pools: The model's state cache tensors.
        has_attention: Whether the step graph has ATTENTION_OUTPUT.
        text_attention: The typical fraction of attention on the source's text, and not on its EOS.
        sha256: The hexadecimal digest of each hashed file, by filename.
    """

    format_version: Literal[1]
    architecture: str
    hyperparameters: Hyperparameters
    parameters: PositiveInt
    languages: Annotated[tuple[LanguagePair, ...], Field(min_length=1)]
    tasks: dict[TaskName, str] = {}
    vocabulary: Vocabulary
    trained_length: PositiveInt
    length_limit: Annotated[int, Field(ge=1, le=MAX_SEQUENCE_TOKENS)]
    pools: tuple[CacheSpec, ...]
    has_attention: bool
    text_attention: Annotated[float, Field(gt=0, le=1)] | None = None
    sha256: dict[str, str]

    def compute_slot_bytes(self, cache_kind: Literal["source", "prefix"], item_size: int) -> int:
        """Return the size of one slot, summed over the state cache tensors of `cache_kind`."""
        return item_size * sum(spec.width for spec in self.pools if spec.kind == cache_kind)


class BundleCard(StrictSchema):
    """The contents of card.toml: the model card. `terms` are the model's terms of use."""

    summary: str
    terms: str
    papers: tuple[str, ...] = ()
    training: str = ""
    quality: str = ""
    limits: str = ""

    def to_toml(self) -> str:
        """Serialize the card. JSON's strings and arrays of strings are also valid TOML."""
        return "".join(
            f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
            for key, value in self.model_dump().items()
        )
