"""The importer for Marian models, such as those of OPUS-MT."""

import torch
from pydantic import BaseModel, PositiveInt, RootModel
from torch import Tensor

from dragoman.bundle.manifest import (
    Hyperparameters,
)
from dragoman.errors import InvalidArgument
from dragoman.export.importers.common import (
    SPECIAL_PIECE_TYPES,
    ActivationName,
    CardFields,
    ConvertedModel,
    PieceProto,
    TokenizerProto,
    extend_vocabulary,
    read_tokenizer_proto,
)
from dragoman.export.importers.marian_languages import (
    TARGET_LANGUAGE_TOKEN_PATTERN,
    infer_language_pairs,
)
from dragoman.export.importers.model_files import CONFIG_FILENAME, ModelFiles, PretrainedTensors

CARD_FIELDS: CardFields = {
    "summary": "A Transformer trained with Marian.",
    "papers": ["Tiedemann and Thottingal (2020), OPUS-MT"],
    "limits": "Trained on single sentences.",
}


class MarianConfig(BaseModel):
    """The fields of config.json that the importer uses."""

    vocab_size: PositiveInt
    d_model: PositiveInt
    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    decoder_attention_heads: PositiveInt
    encoder_ffn_dim: PositiveInt
    decoder_ffn_dim: PositiveInt
    activation_function: ActivationName = "gelu"
    scale_embedding: bool = False
    decoder_start_token_id: int
    eos_token_id: int = 0
    share_encoder_decoder_embeddings: bool = True
    tie_word_embeddings: bool = True


class MarianTokenizerConfig(BaseModel):
    """The fields of tokenizer_config.json that the importer uses."""

    source_lang: str | None = None
    target_lang: str | None = None
    separate_vocabs: bool = False


def convert_model(model_files: ModelFiles) -> ConvertedModel:
    """Convert a Marian model to the `marian` architecture.

    Raises:
        InvalidArgument: If a file is missing or invalid, or if the embeddings are not all tied.
    """
    config = model_files.read_validated_json(CONFIG_FILENAME, MarianConfig)
    tokenizer_config = MarianTokenizerConfig()
    if model_files.find_file("tokenizer_config.json"):
        tokenizer_config = model_files.read_validated_json(
            "tokenizer_config.json", MarianTokenizerConfig
        )
    is_tied = config.share_encoder_decoder_embeddings and config.tie_word_embeddings
    if tokenizer_config.separate_vocabs or not is_tied:
        raise InvalidArgument(
            f"{model_files.name} has separate source and target vocabularies or embeddings; "
            "only Marian models that share them can be imported"
        )
    ids_by_piece = model_files.read_validated_json("vocab.json", RootModel[dict[str, int]]).root
    if (
        ids_by_piece.get("<pad>") != config.decoder_start_token_id
        or ids_by_piece.get("</s>") != config.eos_token_id
    ):
        raise InvalidArgument(
            f"{model_files.name}: outputs must start with <pad> and end with </s>"
        )
    pieces_by_id = {token_id: piece for piece, token_id in ids_by_piece.items()}
    piece_count = min(max(pieces_by_id) + 1, config.vocab_size)
    vocabulary = [pieces_by_id.get(token_id) for token_id in range(piece_count)]

    def load_tokenizer(file_name: str) -> TokenizerProto:
        tokenizer_proto = read_tokenizer_proto(model_files.require_file(file_name))
        _renumber_pieces(tokenizer_proto, vocabulary)
        return extend_vocabulary(tokenizer_proto, model_files, config.vocab_size)

    hyperparameters: Hyperparameters = {
        "vocabulary": config.vocab_size,
        "width": config.d_model,
        "encoder_heads": config.encoder_attention_heads,
        "decoder_heads": config.decoder_attention_heads,
        "encoder_inner_width": config.encoder_ffn_dim,
        "decoder_inner_width": config.decoder_ffn_dim,
        "encoder_layers": config.encoder_layers,
        "decoder_layers": config.decoder_layers,
        "activation": config.activation_function,
        "scales_embedding": config.scale_embedding,
    }
    return ConvertedModel(
        architecture="marian",
        hyperparameters=hyperparameters,
        tokenizer_proto=load_tokenizer("target.spm"),
        source_tokenizer_proto=load_tokenizer("source.spm"),
        tensors=_convert_tensors(model_files.load_tensors(), config),
        languages=infer_language_pairs(
            tokenizer_config.source_lang, tokenizer_config.target_lang, ids_by_piece
        ),
        tasks={},
        card_fields=CARD_FIELDS,
    )


def _renumber_pieces(tokenizer_proto: TokenizerProto, vocabulary: list[str | None]) -> None:
    """Replace the pieces of `tokenizer_proto` with `vocabulary`, which both tokenizers share.

    The tokenizer still segments text into its original pieces. Of the other tokenizer's pieces it
    uses only single characters, which get the lowest score.
    """
    original_pieces = {
        entry.piece: (entry.score, entry.type)
        for entry in tokenizer_proto.pieces
        if entry.piece != "<s>"
    }
    min_score = min(score for score, _ in original_pieces.values())
    del tokenizer_proto.pieces[:]
    for token_id, piece in enumerate(vocabulary):
        if not piece or TARGET_LANGUAGE_TOKEN_PATTERN.fullmatch(piece):
            control_piece = piece or f"<unused_{token_id}>"
            tokenizer_proto.pieces.add(piece=control_piece, type=PieceProto.CONTROL)
            continue
        fallback_type = PieceProto.NORMAL if len(piece) == 1 else PieceProto.UNUSED
        score, piece_type = original_pieces.get(piece, (min_score, fallback_type))
        piece_type = SPECIAL_PIECE_TYPES.get(piece, piece_type)
        tokenizer_proto.pieces.add(piece=piece, score=score, type=piece_type)


def _convert_tensors(hf_tensors: PretrainedTensors, config: MarianConfig) -> dict[str, Tensor]:
    """Return the state dict of `zoo.marian.Marian`."""
    embedding_name = hf_tensors.find_first_name(
        "model.shared.weight",
        "model.encoder.embed_tokens.weight",
        "model.decoder.embed_tokens.weight",
        "lm_head.weight",
    )
    hf_tensors.setdefault("final_logits_bias", torch.zeros(1, len(hf_tensors[embedding_name])))
    tensors = {
        "embedding.weight": hf_tensors.concatenate_tensors(embedding_name),
        "output_bias": hf_tensors.concatenate_tensors("final_logits_bias")[0],
    }
    layer_counts = {"encoder": config.encoder_layers, "decoder": config.decoder_layers}
    for stack, layer_count in layer_counts.items():
        layer_map = _map_layer_tensors(is_decoder=stack == "decoder")
        for layer_index in range(layer_count):
            for name, hf_names in layer_map.items():
                tensors[f"{stack}.{layer_index}.{name}"] = hf_tensors.concatenate_tensors(
                    *(f"model.{stack}.layers.{layer_index}.{hf_name}" for hf_name in hf_names)
                )
    return tensors


def _map_layer_tensors(is_decoder: bool) -> dict[str, list[str]]:
    """Map each tensor of one layer to the Transformers tensors that are concatenated into it."""
    attention_names = {"self_attention": "self_attn"}
    if is_decoder:
        attention_names["cross_attention"] = "encoder_attn"
    module_map = {"expand": ["fc1"], "contract": ["fc2"], "norm": ["final_layer_norm"]}
    for name, hf_name in attention_names.items():
        module_map[f"{name}.norm"] = [f"{hf_name}_layer_norm"]
        module_map[f"{name}.query"] = [f"{hf_name}.q_proj"]
        module_map[f"{name}.key_value"] = [f"{hf_name}.k_proj", f"{hf_name}.v_proj"]
        module_map[f"{name}.output"] = [f"{hf_name}.out_proj"]
    return {
        f"{name}.{parameter}": [f"{hf_name}.{parameter}" for hf_name in hf_names]
        for name, hf_names in module_map.items()
        for parameter in ("weight", "bias")
    }
