"""Loads an ensemble: a directory whose only file, ensemble.toml, lists weighted member bundles."""

import hashlib
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from dragoman.bundle.loader import Bundle, check_format_version, wrap_bundle_errors
from dragoman.bundle.manifest import (
    ENSEMBLE_FILENAME,
    SOURCE_TOKENIZER_FILENAME,
    TOKENIZER_FILENAME,
    UNDETERMINED_PAIR,
    WEIGHTS_FILENAME,
    BundleCard,
    CacheSpec,
    LanguagePair,
    Manifest,
    StrictSchema,
)
from dragoman.errors import UnknownModel


class EnsembleConfig(StrictSchema):
    """The contents of ensemble.toml. The field names are stored, so do not rename them.

    Attributes:
        members: The relative weight of each member, by model name.
        summary: For the model card. The default lists the members.
        quality: For the model card.
    """

    format_version: Literal[1] = 1
    members: dict[str, Annotated[float, Field(gt=0, le=1e9)]] = Field(min_length=2, max_length=16)
    summary: str = ""
    quality: str = ""


def load_ensemble(directory: Path, find_member: Callable[[str], Bundle]) -> Bundle:
    """Load the ensemble in `directory`, resolving each member's name with `find_member`.

    Raises:
        DamagedBundle: If ensemble.toml is invalid, a member is unknown or damaged, or the members
            have different tokenizers or no language pair in common.
    """
    with wrap_bundle_errors(directory / ENSEMBLE_FILENAME) as path:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        check_format_version(fields)
        config = EnsembleConfig.model_validate(fields)
        total_weight = sum(config.members.values())
        try:
            weighted_members = [
                (find_member(name), weight / total_weight)
                for name, weight in sorted(config.members.items())
            ]
        except UnknownModel as error:
            raise ValueError(error) from None
        manifest = _merge_manifests(weighted_members)
    members = [member for member, _ in weighted_members]
    card = BundleCard(
        summary=config.summary or f"An ensemble of {', '.join(config.members)}.",
        terms=" ".join(dict.fromkeys(member.card.terms for member in members)),
        quality=config.quality,
    )
    return Bundle(
        name=directory.name,
        directory=directory,
        manifest=manifest,
        card=card,
        tokenizer=members[0].tokenizer,
        source_tokenizer=members[0].source_tokenizer,
        members=tuple(weighted_members),
        lexicon=next((member.lexicon for member in members if member.lexicon), None),
    )


def format_member_cache_name(member: Bundle, cache_spec: CacheSpec) -> str:
    """Return the name that a member's state cache tensor has in the ensemble's manifest."""
    return f"{member.name}/{cache_spec.name}"


def _merge_manifests(weighted_members: list[tuple[Bundle, float]]) -> Manifest:
    """Return a manifest with all the members' caches, and the tasks that they all support."""
    members = [member for member, _ in weighted_members]
    _check_same_tokenizers(members)
    manifests = [member.manifest for member in members]
    common_tasks = {
        name: prefix
        for name, prefix in manifests[0].tasks.items()
        if all(manifest.tasks.get(name) == prefix for manifest in manifests)
    }
    cache_specs = tuple(
        cache_spec.model_copy(update={"name": format_member_cache_name(member, cache_spec)})
        for member in members
        for cache_spec in member.manifest.pools
    )
    # An ensemble has no weights file, so its digest is derived from those of its members.
    identity = " ".join(f"{member.weights_sha256} {weight}" for member, weight in weighted_members)
    return Manifest(
        format_version=manifests[0].format_version,
        architecture="ensemble",
        hyperparameters={},
        parameters=sum(manifest.parameters for manifest in manifests),
        languages=_intersect_language_pairs(manifests),
        tasks=common_tasks,
        vocabulary=manifests[0].vocabulary,
        trained_length=min(manifest.trained_length for manifest in manifests),
        length_limit=min(manifest.length_limit for manifest in manifests),
        pools=cache_specs,
        has_attention=any(manifest.has_attention for manifest in manifests),
        sha256={WEIGHTS_FILENAME: hashlib.sha256(identity.encode()).hexdigest()},
    )


def _check_same_tokenizers(members: list[Bundle]) -> None:
    first, *others = members
    for other in others:
        for filename in (TOKENIZER_FILENAME, SOURCE_TOKENIZER_FILENAME):
            if first.manifest.sha256.get(filename) != other.manifest.sha256.get(filename):
                raise ValueError(f"{first.name} and {other.name} have different tokenizers")


def _intersect_language_pairs(manifests: list[Manifest]) -> tuple[LanguagePair, ...]:
    """Return the common pairs, ignoring the members whose source language is undetermined."""
    declared_pairs = [
        manifest.languages
        for manifest in manifests
        if manifest.languages[0].source != UNDETERMINED_PAIR.source
    ]
    if not declared_pairs:
        return manifests[0].languages
    common_pairs = tuple(
        pair for pair in declared_pairs[0] if all(pair in pairs for pairs in declared_pairs)
    )
    if not common_pairs:
        raise ValueError("the members have no language pair in common")
    return common_pairs
