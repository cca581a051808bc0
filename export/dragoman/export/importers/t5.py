"""The importer for T5, Flan-T5 and models that are fine-tuned from them."""

import base64
import re
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, field_validator
from torch import Tensor

from dragoman.bundle.manifest import UNDETERMINED_PAIR, Hyperparameters, LanguagePair
from dragoman.errors import InvalidArgument
from dragoman.export.importers.common import (
    SPECIAL_PIECE_TYPES,
    CardFields,
    ConvertedModel,
    PieceProto,
    TokenizerProto,
    extend_vocabulary,
    read_tokenizer_proto,
    validate_activation,
)
from dragoman.export.importers.model_files import CONFIG_FILENAME, ModelFiles, PretrainedTensors

TRANSLATION_TASK_PATTERN = re.compile(r"translation_([a-z]{2,3})_to_([a-z]{2,3})")
# From appendix D of the paper. The caller labels a task's second input: "A. sentence2: B."
PAPER_TASK_PREFIXES = {
    "cola": "cola sentence: ",
    "sst2": "sst2 sentence: ",
    "mrpc": "mrpc sentence1: ",
    "stsb": "stsb sentence1: ",
    "rte": "rte sentence1: ",
    "mnli": "mnli hypothesis: ",
    "qnli": "qnli question: ",
    "squad": "question: ",
}
CARD_FIELDS: CardFields = {
    "summary": "2019: a Transformer that reads its task as text.",
    "papers": ["Raffel et al. (2020), Exploring the Limits of Transfer Learning"],
    "limits": "It leaves out characters that its tokenizer lacks, among them Ä and Ö.",
}


class T5TaskConfig(BaseModel):
    prefix: str = ""


class T5Config(BaseModel):
    """The fields of config.json that the importer uses, with the defaults of Transformers."""

    vocab_size: PositiveInt = 32128
    d_model: PositiveInt = 512
    d_kv: PositiveInt = 64
    d_ff: PositiveInt = 2048
    num_layers: PositiveInt = 6
    num_decoder_layers: PositiveInt | None = None
    num_heads: PositiveInt = 8
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None
    task_specific_params: dict[str, T5TaskConfig] | None = None
    model_type: str
    # These must be the tokenizer's ids of <pad> and </s>.
    decoder_start_token_id: Literal[0] | None = 0
    eos_token_id: Literal[1] = 1

    @field_validator("feed_forward_proj")
    @classmethod
    def _normalize_activation(cls, name: str) -> str:
        """Validate `name`. In Transformers, "gated-gelu" means the tanh approximation of GELU."""
        validate_activation(name.removeprefix("gated-"))
        return "gated-gelu_new" if name == "gated-gelu" else name

    @property
    def is_gated(self) -> bool:
        return self.feed_forward_proj.startswith("gated-")

    @property
    def layer_counts(self) -> dict[str, int]:
        return {"encoder": self.num_layers, "decoder": self.num_decoder_layers or self.num_layers}

    @property
    def scales_output(self) -> bool:
        """Whether the logits are scaled. Before Transformers 5, tied embeddings implied it."""
        if self.scale_decoder_outputs is None:
            return self.tie_word_embeddings and self.model_type == "t5"
        return self.scale_decoder_outputs


def convert_model(model_files: ModelFiles) -> ConvertedModel:
    """Convert a T5 model to the `t5` architecture, or raise InvalidArgument."""
    config = model_files.read_validated_json(CONFIG_FILENAME, T5Config)
    tokenizer_proto = _load_tokenizer(model_files, config.vocab_size)
    tensors = _convert_tensors(model_files.load_tensors(), config)
    hyperparameters: Hyperparameters = {
        "vocabulary": config.vocab_size,
        "width": config.d_model,
        "heads": config.num_heads,
        "head_width": config.d_kv,
        "inner_width": config.d_ff,
        "encoder_layers": config.layer_counts["encoder"],
        "decoder_layers": config.layer_counts["decoder"],
        "buckets": config.relative_attention_num_buckets,
        "reach": config.relative_attention_max_distance,
        "epsilon": config.layer_norm_epsilon,
        "activation": config.feed_forward_proj.removeprefix("gated-"),
        "is_gated": config.is_gated,
        "is_tied": "output.weight" not in tensors,
        "scales_output": config.scales_output,
    }
    languages, tasks = _infer_languages_and_tasks(config)
    return ConvertedModel(
        architecture="t5",
        hyperparameters=hyperparameters,
        tensors=tensors,
        tokenizer_proto=tokenizer_proto,
        source_tokenizer_proto=None,
        languages=languages,
        tasks=tasks,
        card_fields=CARD_FIELDS,
    )


def _infer_languages_and_tasks(config: T5Config) -> tuple[tuple[LanguagePair, ...], dict[str, str]]:
    """Return the language pairs in `task_specific_params`, and the prefix of each other task."""
    prefixes = {name: task.prefix for name, task in (config.task_specific_params or {}).items()}
    languages = tuple(
        LanguagePair(source=match[1], target=match[2], prefix=prefix)
        for name, prefix in prefixes.items()
        if (match := TRANSLATION_TASK_PATTERN.fullmatch(name))
    )
    tasks = {"prompt": ""}
    if "summarization" in prefixes:
        tasks["summarize"] = prefixes["summarization"]
        if not config.is_gated:  # The later, gated models were not trained on these prefixes.
            tasks |= PAPER_TASK_PREFIXES
    return languages or (UNDETERMINED_PAIR,), tasks


def _convert_tensors(hf_tensors: PretrainedTensors, config: T5Config) -> dict[str, Tensor]:
    """Return the state dict of `zoo.t5.T5`."""
    embedding_name = hf_tensors.find_first_name(
        "shared.weight", "encoder.embed_tokens.weight", "lm_head.weight"
    )
    # For each module, the Transformers modules whose weights are concatenated into its weight.
    module_map = {"embedding": [embedding_name.removesuffix(".weight")]}
    output_weight = hf_tensors.get("lm_head.weight")
    if output_weight is not None and not output_weight.equal(hf_tensors[embedding_name]):
        module_map["output"] = ["lm_head"]
    for stack, layer_count in config.layer_counts.items():
        module_map[f"{stack}_norm"] = [f"{stack}.final_layer_norm"]
        module_map[f"{stack}_positions"] = [
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        ]
        layer_map = _map_layer_modules(stack == "decoder", config.is_gated)
        for layer_index in range(layer_count):
            for name, hf_names in layer_map.items():
                module_map[f"{stack}.{layer_index}.{name}"] = [
                    f"{stack}.block.{layer_index}.layer.{hf_name}" for hf_name in hf_names
                ]
    return {
        f"{name}.weight": hf_tensors.concatenate_tensors(
            *(f"{hf_name}.weight" for hf_name in hf_names)
        )
        for name, hf_names in module_map.items()
    }


def _map_layer_modules(is_decoder: bool, is_gated: bool) -> dict[str, list[str]]:
    """Map the modules of one layer to those of Transformers, which numbers the sublayers."""
    attention_names = {"self_attention": "SelfAttention"}
    if is_decoder:
        attention_names["cross_attention"] = "EncDecAttention"
    module_map = {}
    for index, (name, hf_name) in enumerate(attention_names.items()):
        module_map[f"{name}.norm"] = [f"{index}.layer_norm"]
        module_map[f"{name}.query"] = [f"{index}.{hf_name}.q"]
        module_map[f"{name}.key_value"] = [f"{index}.{hf_name}.k", f"{index}.{hf_name}.v"]
        module_map[f"{name}.output"] = [f"{index}.{hf_name}.o"]
    ffn_index = len(attention_names)
    module_map["feed_forward.norm"] = [f"{ffn_index}.layer_norm"]
    linear_names = {"expand": "wi_0", "gated": "wi_1"} if is_gated else {"expand": "wi"}
    for name, hf_name in (linear_names | {"contract": "wo"}).items():
        module_map[f"feed_forward.{name}"] = [f"{ffn_index}.DenseReluDense.{hf_name}"]
    return module_map


def _load_tokenizer(model_files: ModelFiles, vocabulary_size: int) -> TokenizerProto:
    """Read spiece.model, or else tokenizer.json, which is all that Transformers 5 saves."""
    if model_files.find_file("spiece.model") or not model_files.find_file("tokenizer.json"):
        tokenizer_proto = read_tokenizer_proto(model_files.require_file("spiece.model"))
        return extend_vocabulary(tokenizer_proto, model_files, vocabulary_size)
    try:
        tokenizer_proto = _convert_tokenizer_json(model_files.read_json("tokenizer.json"))
        return extend_vocabulary(tokenizer_proto, model_files, vocabulary_size)
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"{model_files.name}: tokenizer.json is not a T5 tokenizer: {error!r}"
        ) from None


def _convert_tokenizer_json(tokenizer_json: dict[str, Any]) -> TokenizerProto:
    tokenizer_proto = TokenizerProto()
    for piece, score in tokenizer_json["model"]["vocab"]:
        piece_type = SPECIAL_PIECE_TYPES.get(piece, PieceProto.NORMAL)
        tokenizer_proto.pieces.add(piece=piece, score=score, type=piece_type)
    root_normalizer = tokenizer_json["normalizer"] or {}
    for normalizer in root_normalizer.get("normalizers", [root_normalizer]):
        if character_map := normalizer.get("precompiled_charsmap"):
            tokenizer_proto.normalizer_spec.precompiled_charsmap = base64.b64decode(character_map)
    return tokenizer_proto
