"""Randomly initialized models of each architecture, small enough to export in seconds."""

import io
from functools import cache

import torch
from safetensors.torch import save_file
from sentencepiece import SentencePieceTrainer
from torch.onnx._internal.exporter._registration import ONNXRegistry

from dragoman.export.checkpoint import ModelCheckpoint
from dragoman.zoo import ARCHITECTURES
from support.helpers import SENTENCES

# torch.onnx.export rebuilds its operator registry for every graph, which is about a third of its
# time on a small model. The registry never changes, so all exports in a test session share one.
ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))

VOCABULARY_SIZE = 70
SPECIAL_TOKEN_COUNT = 4
# No size equals that of a built-in model, and few are multiples of the SIMD lane count.
TINY_HYPERPARAMETERS = {
    "fixed-vector": {"width": 12, "cells": 20, "layers": 3},
    "attention": {"width": 12, "cells": 20, "residual_layers": 1, "alignment_width": 9},
    "rctm": {"width": 12, "cells": 20, "widest_kernel": 4},
    "gru": {"width": 12, "cells": 20, "maxout_units": 7, "reverse_source": True},
    "rnnsearch": {"width": 12, "cells": 20, "alignment_width": 9, "maxout_units": 7},
    "pointer-generator": {"width": 12, "cells": 20},
    "transformer": {
        "width": 24,
        "heads": 2,
        "inner_width": 40,
        "encoder_layers": 1,
        "decoder_layers": 2,
    },
    "t5": {
        "width": 20,
        "heads": 2,
        "head_width": 8,
        "inner_width": 28,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "buckets": 8,
        "reach": 12,
        "activation": "gelu_new",
        "is_gated": True,
        "is_tied": False,
    },
    "marian": {
        "width": 16,
        "encoder_heads": 2,
        "decoder_heads": 2,
        "encoder_inner_width": 28,
        "decoder_inner_width": 20,
        "encoder_layers": 1,
        "decoder_layers": 1,
    },
}


def create_tiny_model(architecture):
    """Return a seeded float32 model in evaluation mode, whose weights are exact in float16."""
    torch.manual_seed(0)
    model = ARCHITECTURES[architecture](VOCABULARY_SIZE, **TINY_HYPERPARAMETERS[architecture])
    return model.half().float().eval()


def create_random_tokens(*shape):
    """Return random token ids of the given shape, none of which is a special token."""
    return torch.randint(SPECIAL_TOKEN_COUNT, VOCABULARY_SIZE, shape)


def create_tiny_checkpoint(architecture, directory):
    """Write the weights of `create_tiny_model` and a tokenizer to `directory`."""
    weights_path = directory / "tiny.safetensors"
    save_file(create_tiny_model(architecture).half().state_dict(), weights_path)
    tokenizer_path = directory / "pieces.model"
    tokenizer_path.write_bytes(_train_tokenizer())
    hyperparameters = {"vocabulary": VOCABULARY_SIZE, **TINY_HYPERPARAMETERS[architecture]}
    return ModelCheckpoint(weights_path, tokenizer_path, architecture, hyperparameters)


@cache
def _train_tokenizer():
    model_buffer = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model_buffer,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        minloglevel=2,
        pad_id=0,
        unk_id=1,
        bos_id=2,
        eos_id=3,
    )
    return model_buffer.getvalue()
