"""Small T5 and Marian models with random weights, saved by Hugging Face Transformers itself."""

import io
import json

import torch
import transformers
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from support.helpers import SENTENCES

GERMAN_SENTENCES = [
    "Ein Hund rennt über die Straße.",
    "Der Laden schließt um sechs, und mein Bruder kocht Suppe.",
    "Wir wussten nicht, dass die Brücke gesperrt war.",
    "Drei Jungen spielen Fußball, bis es dunkel wird.",
]
T5_TASKS = {
    "summarization": {"prefix": "summarize: ", "num_beams": 4},
    "translation_en_to_de": {"prefix": "translate to German: "},
    "translation_en_to_fr": {"prefix": "translate to French: "},
}


def _train_tokenizer(path, sentences, vocabulary_size, **special_ids):
    """Write a SentencePiece model to `path`, and return its pieces."""
    model_buffer = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model_buffer,
        vocab_size=vocabulary_size,
        minloglevel=2,
        **special_ids,
    )
    path.write_bytes(model_buffer.getvalue())
    return SentencePieceProcessor(model_file=str(path)).id_to_piece(list(range(vocabulary_size)))


def _create_random_model(model_class, config, noise_std):
    """Add noise to every tensor, because an initial value such as 0 could hide its omission."""
    torch.manual_seed(0)
    model = model_class(config).eval()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if "embed_positions" not in name:
            tensor.data.add_(noise_std * torch.randn_like(tensor))
    return model


def save_random_t5(directory, **config_overrides):
    """Save a T5 model to the new `directory`, and return it and its tokenizer."""
    directory.mkdir()
    sentences = [*SENTENCES, "French: German: summarize: cola 2"]
    _train_tokenizer(
        directory / "spiece.model", sentences, 90, pad_id=0, eos_id=1, unk_id=2, bos_id=-1
    )
    tokenizer = transformers.T5Tokenizer.from_pretrained(directory, extra_ids=4)
    sizes = {"d_model": 24, "d_kv": 8, "d_ff": 36, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(
        vocab_size=100,
        num_decoder_layers=2,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=20,
        decoder_start_token_id=0,
        task_specific_params=T5_TASKS,
        **sizes | config_overrides,
    )
    model = _create_random_model(transformers.T5ForConditionalGeneration, config, noise_std=0.1)
    if config_overrides.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, tokenizer


def save_random_marian(directory):
    """Save a multilingual Marian model to the new `directory`, and return it and its tokenizer."""
    directory.mkdir()
    source_pieces = _train_tokenizer(directory / "source.spm", SENTENCES, 80)
    target_pieces = _train_tokenizer(directory / "target.spm", GERMAN_SENTENCES, 48)
    normal_pieces = sorted({*source_pieces, *target_pieces} - {"<s>", "</s>", "<unk>"})
    pieces = ["</s>", "<unk>", ">>deu<<", ">>nl<<", *normal_pieces, "<pad>"]
    ids_by_piece = {piece: token_id for token_id, piece in enumerate(pieces)}
    (directory / "vocab.json").write_text(json.dumps(ids_by_piece))
    paths = (str(directory / name) for name in ("source.spm", "target.spm", "vocab.json"))
    tokenizer = transformers.MarianTokenizer(*paths, source_lang="eng", target_lang="GERMANIC")
    config = transformers.MarianConfig(
        vocab_size=len(pieces),
        d_model=24,
        encoder_layers=2,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=3,
        encoder_ffn_dim=36,
        decoder_ffn_dim=20,
        activation_function="swish",
        scale_embedding=True,
        pad_token_id=len(pieces) - 1,
        decoder_start_token_id=len(pieces) - 1,
        eos_token_id=0,
    )
    model = _create_random_model(transformers.MarianMTModel, config, noise_std=0.2)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, tokenizer
