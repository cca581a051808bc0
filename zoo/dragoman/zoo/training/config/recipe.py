"""The schema of a recipe, the configuration of a training run.

Field names are the keys of recipe files and checkpoints, so they cannot be renamed. In them,
`pieces` is a number of tokens, and `longest` is a maximum length. Paths are relative to the data
directory.
"""

import operator
from pathlib import PurePath
from typing import Annotated, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dragoman.bundle.manifest import (
    MAX_SEQUENCE_TOKENS,
    Hyperparameters,
    LanguagePair,
    StrictSchema,
)
from dragoman.zoo import TRAINABLE_ARCHITECTURES

UnitInterval = Annotated[float, Field(ge=0, le=1)]
HalfOpenUnitInterval = Annotated[float, Field(ge=0, lt=1)]

DEFAULT_LEARNING_RATE = 0.002
FINE_TUNING_LEARNING_RATE = 0.0002


def shorten_absolute_path(path: str) -> str:
    """Reduce an absolute `path` to its last component, because any client can read a model card."""
    return PurePath(path).name if PurePath(path).is_absolute() else path


class RecipeSection(StrictSchema):
    """A table of a recipe. It rejects unknown keys, infinity and NaN."""

    model_config = ConfigDict(allow_inf_nan=False)


class ModelConfig(RecipeSection):
    """Either a new model of `architecture`, or a parent model to fine-tune."""

    architecture: str | None = None
    hyperparameters: Hyperparameters = Field(default_factory=dict)
    start_from: str | None = None  # A built-in model, or the directory of a bundle or a run.
    dropout: HalfOpenUnitInterval = 0.1

    @model_validator(mode="after")
    def _check_new_or_inherited(self) -> Self:
        if self.start_from and (self.architecture or self.hyperparameters):
            raise ValueError("start_from cannot be combined with architecture or hyperparameters")
        if not self.start_from and self.architecture not in TRAINABLE_ARCHITECTURES:
            raise ValueError(
                f"set start_from, or an architecture: {', '.join(TRAINABLE_ARCHITECTURES)}"
            )
        return self


class TokenizerConfig(RecipeSection):
    """Either an existing tokenizer to `reuse`, or the vocabulary size of a new one."""

    reuse: str | None = None  # A model, as in `start_from`, or a SentencePiece file.
    pieces: PositiveInt = 8192

    @model_validator(mode="after")
    def _check_new_or_reused(self) -> Self:
        if self.reuse and "pieces" in self.model_fields_set:
            raise ValueError("pieces is the size of a new tokenizer, so set either that or reuse")
        return self


class ReversalTaskConfig(RecipeSection):
    """A synthetic corpus whose sources are random letters, and whose targets are their reversal."""

    pairs: Annotated[int, Field(ge=1, le=10_000_000)]
    longest: Annotated[int, Field(ge=1, lt=MAX_SEQUENCE_TOKENS)]  # In letters.
    seed: NonNegativeInt = 0


class ParallelTextConfig(RecipeSection):
    """Sentence pairs from two line-aligned files, two columns of a TSV file, or `reversal`."""

    source: str | None = None
    target: str | None = None
    tsv: str | None = None
    columns: tuple[PositiveInt, PositiveInt] | tuple[str, str] | None = None  # Numbered from 1.
    quoted: bool | None = None  # Whether cells use CSV quoting. If None, signs of it are an error.
    reversal: ReversalTaskConfig | None = None

    @model_validator(mode="after")
    def _check_single_format(self) -> Self:
        format_keys = ("source", "target", "tsv", "columns", "reversal")
        present_keys = {key for key in format_keys if getattr(self, key)}
        if present_keys == {"tsv"}:
            raise ValueError(
                "set the source and target columns: [1, 2], or if the file has a header, "
                'their names, as in ["English", "German"]'
            )
        if present_keys not in ({"source", "target"}, {"tsv", "columns"}, {"reversal"}):
            raise ValueError("set either source and target, or tsv and columns, or reversal")
        return self

    @property
    def file_names(self) -> list[str]:
        return [name for name in (self.source, self.target, self.tsv) if name]

    def __str__(self) -> str:
        return " + ".join(map(shorten_absolute_path, self.file_names)) or "reversed letters"


class CorpusConfig(ParallelTextConfig):
    """A training corpus.

    A checkpoint stores the recipe, and resumes only with an equal one. So the keys that the
    first checkpoints lack are serialized only when they are set.
    """

    weight: PositiveInt = 1  # The number of copies in an epoch.
    # Files that list the pairs to leave out, by line number from 1.
    exclude: Annotated[tuple[str, ...], Field(exclude_if=operator.not_)] = ()
    # The probability with which each pair is used.
    sample_fraction: Annotated[float | None, Field(gt=0, le=1, exclude_if=operator.not_)] = None
    # A lower limit than `batches.longest`, in tokens, for this corpus.
    max_length: Annotated[int | None, Field(ge=2, exclude_if=operator.not_)] = None
    # If not 0, the targets are the parent model's distributions, with this loss weight.
    distillation_weight: Annotated[float, Field(ge=0, le=1000, exclude_if=operator.not_)] = 0

    @model_validator(mode="after")
    def _check_exclude(self) -> Self:
        if self.exclude and not self.source:
            raise ValueError("exclude needs parallel files: set source and target")
        return self


class ValidationConfig(ParallelTextConfig):
    """The validation set, and the checkpointing and early stopping that depend on it."""

    every: PositiveInt = 1000  # Steps between validations, each of which saves a checkpoint.
    patience: PositiveInt | None = None  # Stop after this many validations without a better BLEU.
    average: PositiveInt = 1  # The number of best checkpoints to average.


class AugmentationConfig(RecipeSection):
    """The probability with which each augmentation is applied to a pair."""

    placeholders: UnitInterval = 0.12  # The server uses one for each URL or glossary term.
    drop_full_stops: UnitInterval = 0
    lower_case: UnitInterval = 0


class BatchingConfig(RecipeSection):
    """The maximum tokens in a batch, with padding, and in a sentence, with its EOS token."""

    pieces: PositiveInt = 4096
    longest: Annotated[int, Field(ge=2, le=MAX_SEQUENCE_TOKENS)] = 128


class OptimizerConfig(RecipeSection):
    """The settings of the optimizers, of gradient clipping and of the loss."""

    muon: bool = True  # Muon for the hidden layers' matrices, and AdamW for the rest.
    muon_momentum: HalfOpenUnitInterval = 0.95
    muon_weight_decay: UnitInterval = 0.05
    adamw_betas: tuple[HalfOpenUnitInterval, HalfOpenUnitInterval] = (0.9, 0.98)
    adamw_weight_decay: UnitInterval = 0.03
    clip_norm: PositiveFloat = 1.0
    label_smoothing: HalfOpenUnitInterval = 0.1
    mixed_precision: bool = True  # Applies only if the device has native bfloat16.


class InputPolicyConfig(RecipeSection):
    """Whether the decoder's inputs in training are gold tokens, its own predictions, or a mix."""

    name: Literal["teacher-forcing", "scheduled-sampling", "free-running"] = "teacher-forcing"
    samples: bool = True  # Whether a prediction is a sample, as opposed to the argmax.
    # For scheduled sampling: the decay of the teacher forcing ratio, and its final value.
    decay: Literal["linear", "exponential", "inverse-sigmoid"] = "inverse-sigmoid"
    last_share: Annotated[float, Field(ge=0, le=0.99)] = 0.75

    @property
    def applicable_fields(self) -> set[str]:
        """The names of the fields that affect this policy."""
        if self.name == "teacher-forcing":
            return {"name"}
        if self.name == "free-running":
            return {"name", "samples"}
        return set(InputPolicyConfig.model_fields)

    @model_validator(mode="after")
    def _check_fields_apply(self) -> Self:
        if unused_fields := self.model_fields_set - self.applicable_fields:
            raise ValueError(f"{self.name} has no {min(unused_fields)}; use scheduled-sampling")
        if not self.last_share and self.decay != "linear":
            raise ValueError("only a linear decay reaches a last_share of 0")
        return self


class ScheduleConfig(RecipeSection):
    """The number of steps, and the learning rate schedule: warmup, constant, linear decay."""

    steps: PositiveInt
    rate: PositiveFloat = DEFAULT_LEARNING_RATE  # The peak learning rate.
    warm_up: NonNegativeInt = 300  # In steps.
    decay: UnitInterval = 0.7  # The final fraction of the steps, over which the rate decays.

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`, which counts from 0."""
        warmup_factor = (step + 1) / max(self.warm_up, 1)
        decay_factor = (self.steps - step) / max(self.decay * self.steps, 1)
        return self.rate * min(warmup_factor, 1, decay_factor)


class CardConfig(RecipeSection):
    """The parts of the model card that the recipe's author writes."""

    summary: str = ""
    terms: str = ""
    papers: tuple[str, ...] = ()
    data: str = ""
    limits: str = ""


class Recipe(RecipeSection):
    """The complete configuration of a training run. docs/training.md describes its keys."""

    languages: LanguagePair
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    model: ModelConfig
    tokenizer: TokenizerConfig = TokenizerConfig()
    corpora: Annotated[list[CorpusConfig], Field(min_length=1)]
    validation: ValidationConfig
    augmentation: AugmentationConfig = AugmentationConfig()
    batches: BatchingConfig = BatchingConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    regime: InputPolicyConfig = InputPolicyConfig()
    schedule: ScheduleConfig
    card: CardConfig = CardConfig()

    @field_validator("languages")
    @classmethod
    def _check_no_prefix(cls, languages: LanguagePair) -> LanguagePair:
        if languages.prefix:
            raise ValueError("a model that is trained from a recipe has no prefix")
        return languages

    @field_validator("schedule")
    @classmethod
    def _apply_fine_tuning_rate(
        cls, schedule: ScheduleConfig, info: ValidationInfo
    ) -> ScheduleConfig:
        """Lower the default learning rate for fine-tuning, to limit catastrophic forgetting."""
        model = info.data.get("model")
        if model and model.start_from and "rate" not in schedule.model_fields_set:
            return schedule.model_copy(update={"rate": FINE_TUNING_LEARNING_RATE})
        return schedule

    @model_validator(mode="after")
    def _check_distillation_has_parent(self) -> Self:
        if not self.model.start_from and any(corpus.distillation_weight for corpus in self.corpora):
            raise ValueError("corpora.distillation_weight needs a parent: set model.start_from")
        return self

    @model_validator(mode="after")
    def _check_inherited_tokenizer(self) -> Self:
        if self.model.start_from and self.tokenizer != TokenizerConfig():
            raise ValueError("model.start_from cannot be combined with tokenizer")
        return self
