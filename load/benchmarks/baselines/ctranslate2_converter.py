"""Converts a bundle's weights to a CTranslate2 model."""

from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.converters import TransformersConverter
from ctranslate2.specs import TransformerSpec
from safetensors.numpy import load_file
from sentencepiece import SentencePieceProcessor

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import TOKENIZER_FILENAME, WEIGHTS_FILENAME

MAX_POSITIONS = 1024
POSITION_ENCODING_BASE = 10_000
LAYER_NORM_EPSILON = 1e-5


def convert_to_ctranslate2(
    bundle: Bundle, original_model_name: str, output_directory: Path, quantization: str = "int8"
) -> None:
    """Write the CTranslate2 equivalent of `bundle` to `output_directory`.

    The zoo's `transformer` architecture is converted from the bundle. An imported model is
    converted from the Hugging Face model `original_model_name`, by CTranslate2's own converter.
    """
    if bundle.manifest.architecture == "transformer":
        _convert_zoo_transformer(bundle, output_directory, quantization)
    else:
        converter = TransformersConverter(original_model_name)
        converter.convert(str(output_directory), quantization=quantization, force=True)


def _convert_zoo_transformer(bundle: Bundle, output_directory: Path, quantization: str) -> None:
    stored_weights = load_file(bundle.directory / WEIGHTS_FILENAME)
    weights = {name: tensor.astype(np.float32) for name, tensor in stored_weights.items()}
    hyperparameters = bundle.manifest.hyperparameters
    layer_counts = (hyperparameters["encoder_layers"], hyperparameters["decoder_layers"])
    spec = TransformerSpec.from_config(layer_counts, hyperparameters["heads"], pre_norm=True)

    def set_linear(linear_spec: Any, *names: str) -> None:
        """Fuse the linear layers with these `names` along their output dimension."""
        linear_spec.weight = np.concatenate([weights[f"{name}.weight"] for name in names])
        linear_spec.bias = np.concatenate([weights[f"{name}.bias"] for name in names])

    def set_layer_norm(norm_spec: Any, name: str) -> None:
        norm_spec.gamma = weights[f"{name}.weight"]
        norm_spec.beta = weights[f"{name}.bias"]

    def set_attention(attention_spec: Any, name: str, *input_groups: tuple[str, ...]) -> None:
        """Each of `input_groups` lists the projections that CTranslate2 fuses into one."""
        set_layer_norm(attention_spec.layer_norm, f"{name}.norm")
        groups = (*input_groups, ("output",))
        for linear_spec, group in zip(attention_spec.linear, groups, strict=True):
            set_linear(linear_spec, *(f"{name}.{projection}" for projection in group))

    d_model = int(hyperparameters["width"])
    frequencies = POSITION_ENCODING_BASE ** (-np.arange(0, d_model, 2) / d_model)
    angles = np.arange(MAX_POSITIONS)[:, None] * frequencies
    for stack_name, stack in ("encoder", spec.encoder), ("decoder", spec.decoder):
        encodings = np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32)
        stack.position_encodings.encodings = encodings
        set_layer_norm(stack.layer_norm, f"{stack_name}_norm")
        for layer_index, layer in enumerate(stack.layer):
            name = f"{stack_name}.{layer_index}"
            set_attention(layer.self_attention, f"{name}.self_attention", ("query", "key_value"))
            if stack_name == "decoder":
                set_attention(
                    layer.attention, f"{name}.cross_attention", ("query",), ("key_value",)
                )
            set_layer_norm(layer.ffn.layer_norm, f"{name}.norm")
            set_linear(layer.ffn.linear_0, f"{name}.expand")
            set_linear(layer.ffn.linear_1, f"{name}.contract")
    for tied_spec in spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection:
        tied_spec.weight = weights["embedding.weight"]

    tokenizer = SentencePieceProcessor(model_file=str(bundle.directory / TOKENIZER_FILENAME))
    vocabulary = tokenizer.id_to_piece(list(range(tokenizer.vocab_size())))
    spec.register_source_vocabulary(vocabulary)
    spec.register_target_vocabulary(vocabulary)
    spec.config.layer_norm_epsilon = LAYER_NORM_EPSILON
    spec.validate()
    spec.optimize(quantization=quantization)
    spec.save(str(output_directory))
