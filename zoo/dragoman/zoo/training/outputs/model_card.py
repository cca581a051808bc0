"""The model card of a finished run: its data, recipe, cost and scores."""

import json

from dragoman.bundle.manifest import BundleCard
from dragoman.zoo.training.config.recipe import Recipe, shorten_absolute_path
from dragoman.zoo.training.model_builder import InitializedModel
from dragoman.zoo.training.outputs.checkpoint import TrainingCheckpoint

DEFAULT_TERMS = "Not stated. The terms of the training data apply."
VALIDATION_DATA_KEYS = {"source", "target", "tsv", "columns", "quoted", "reversal"}


def build_model_card(
    recipe: Recipe,
    initialized_model: InitializedModel,
    checkpoint: TrainingCheckpoint,
    data_description: str,
    quality_description: str,
) -> BundleCard:
    """Combine `recipe.card`, the run's results, and the card of any parent model."""
    card_config = recipe.card
    parent_name = shorten_absolute_path(recipe.model.start_from or "")
    parent_card = initialized_model.inherited_card or BundleCard(summary="", terms="")
    best_steps = ", ".join(f"{step:,}" for step in checkpoint.best_weights)
    if len(checkpoint.best_weights) > 1:
        weights_description = f"the mean of steps {best_steps}"
    else:
        weights_description = f"from step {best_steps}"

    default_summary = f"A {initialized_model.architecture} model for {recipe.languages}"
    training_sentences = [
        card_config.data,
        f"Data: {data_description}.",
        f"Cost: {checkpoint.step:,} steps, {checkpoint.target_pieces:,} target pieces, "
        f"{checkpoint.seconds / 60:.1f} minutes on {checkpoint.hardware}.",
        f"Recipe: {_format_recipe(recipe)}",
    ]
    quality_sentences = [
        quality_description,
        f"The weights are {weights_description}, chosen on that same set.",
    ]
    if parent_name:
        default_summary += f", fine-tuned from {parent_name}"
        training_sentences.append(
            f"It started from {parent_name}, whose card says: {parent_card.training}"
        )
        quality_sentences.append(f"Before fine-tuning it scored {checkpoint.scores[0]:.2f}.")
    return BundleCard(
        summary=card_config.summary or f"{default_summary}.",
        terms=_join_sentences(parent_card.terms, card_config.terms) or DEFAULT_TERMS,
        papers=tuple(dict.fromkeys(parent_card.papers + card_config.papers)),
        training=_join_sentences(*training_sentences),
        quality=_join_sentences(*quality_sentences),
        limits=card_config.limits,
    )


def _format_recipe(recipe: Recipe) -> str:
    """Return the effective settings as JSON, without those that the card describes in prose."""
    settings = recipe.model_dump(exclude={"card", "corpora", "languages"}, exclude_none=True)
    settings["validation"] = recipe.validation.model_dump(
        exclude=VALIDATION_DATA_KEYS, exclude_none=True
    )
    settings["model"].pop("start_from", None)
    if reused_tokenizer := recipe.model.start_from or recipe.tokenizer.reuse:
        settings["tokenizer"] = {"reuse": shorten_absolute_path(reused_tokenizer)}
    settings["regime"] = recipe.regime.model_dump(include=recipe.regime.applicable_fields)
    return json.dumps(settings, ensure_ascii=False, separators=(",", ":"))


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
