"""Preprocessing with the tokenizers of imported models, and of scripts without spaces."""

import io
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from dragoman.bundle.manifest import LanguagePair
from dragoman.bundle.tokenizer import Tokenizer
from support.stub_translator import (
    get_model_inputs,
    load_transformer,
    preprocess_text,
    translate_with_stub,
)

COMMA = "\N{FULLWIDTH COMMA}"
QUESTION_MARK = "\N{FULLWIDTH QUESTION MARK}"
CHINESE_LINES = [
    "他来了。她走了。请访问了解更多。我们喜欢这个公园,你好吗?",
    "“好”「说」、面积是米(大)!文件在用户里;",
    "abcdefghijklmnopqrstuvwxyz X 0123456789 .:/",
]
GERMAN_LINES = ["Die Stadt ist groß und schön.", "Der Bär aß Käse, Brot und Obst."]
TRANSLATIONS = {"他来了。": "He came.", "她走了。": "She left.", f"你好吗{QUESTION_MARK}": "Fine?"}


def train_tokenizer(lines, **options):
    """Return a serialized SentencePiece model that covers the characters of `lines`."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=400,
        hard_vocab_limit=False,
        character_coverage=1,
        minloglevel=2,
        pad_id=3,
        **options,
    )
    return model.getvalue()


def create_bundle(model_proto, directory, source_language):
    """Return the transformer's bundle with another source tokenizer and source language."""
    path = directory / "source.model"
    path.write_bytes(model_proto)
    bundle, _ = load_transformer()
    pair = LanguagePair(source=source_language, target="en")
    manifest = bundle.manifest.model_copy(update={"languages": [pair]})
    return replace(bundle, source_tokenizer=Tokenizer(path), manifest=manifest)


@pytest.fixture(scope="module")
def chinese_options(tmp_path_factory):
    """The stub translator's keyword arguments for a Chinese-to-English model."""
    bundle = create_bundle(train_tokenizer(CHINESE_LINES), tmp_path_factory.mktemp("zh"), "zh")
    return {"bundle": bundle, "languages": "zh-en"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"我们喜欢公园{COMMA}你好吗{QUESTION_MARK}", None),
        ("我们喜欢\uff08大\uff09公园。", None),
        ("我们喜欢饕餮公园。", "我们喜欢X1公园。"),
        ("面积是10²米。", "面积是X1米。"),
        ("我们\u200e喜欢公园。", "我们X1喜欢公园。"),
        ("文件在C:\\用户\\文件.txt里。", "文件在X1里。"),
    ],
)
def test_only_unknown_or_lost_characters_are_masked(chinese_options, text, expected):
    assert get_model_inputs(text, **chinese_options) == [expected or text]


def test_byte_fallback_supports_only_source_script(tmp_path):
    bundle = create_bundle(train_tokenizer(GERMAN_LINES, byte_fallback=True), tmp_path, "de")
    options = {"bundle": bundle, "languages": "de-en"}

    assert get_model_inputs("Die Äpfel sind schön.", **options) == ["Die Äpfel sind schön."]
    assert get_model_inputs("Die Stadt 東京 ist groß.", **options) == ["Die Stadt X1 ist groß."]


def test_character_of_longer_piece_is_supported_only_in_that_piece(tmp_path):
    model = ModelProto.FromString(train_tokenizer(GERMAN_LINES))
    model.pieces.add(piece="▁Über", score=-1)
    bundle = create_bundle(model.SerializeToString(), tmp_path, "de")
    options = {"bundle": bundle, "languages": "de-en"}

    assert get_model_inputs("Über die Stadt.", **options) == ["Über die Stadt."]
    assert get_model_inputs("Übe die Stadt.", **options) == ["X1 die Stadt."]


@given(
    address=st.sampled_from(
        ["https://a.cn/b?c=1", "www.a.cn", "a.cn", "jo@a.cn", "@jo", "/usr/bin", "max_length", "%s"]
    ),
    following=st.sampled_from(["了解更多。", f"{COMMA}了解更多。", "。"]),
)
def test_address_ends_at_unspaced_script(chinese_options, address, following):
    text = f"请访问{address}{following}"

    assert get_model_inputs(text, **chinese_options) == [f"请访问X1{following}"]
    actual = translate_with_stub(text, "Visit X1 now.", **chinese_options)
    assert actual == f"Visit {address} now."


@given(sentences=st.lists(st.sampled_from(sorted(TRANSLATIONS)), min_size=1, max_size=5))
def test_translations_of_unspaced_sentences_are_separated(chinese_options, sentences):
    expected = " ".join(TRANSLATIONS[sentence] for sentence in sentences)
    actual = translate_with_stub("".join(sentences), TRANSLATIONS.get, **chinese_options)

    assert actual == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("他来了。 她走了。", "He came. She left."),
        ("他来了。\n她走了。", "He came.\nShe left."),
        ("他来了。🎉她走了。", "He came.🎉 She left."),
        ("<b>他来了。</b><i>她走了。</i>", "<b>He came.</b> <i>She left.</i>"),
        ("他来了。“她走了。他来了。”她走了。", "He came. “She left. He came.” She left."),
    ],
)
def test_space_is_inserted_outside_markup_and_quotes(chinese_options, text, expected):
    assert translate_with_stub(text, TRANSLATIONS.get, **chinese_options) == expected


def test_clauses_of_long_unspaced_sentence_are_separated(chinese_options):
    text = COMMA.join(["我们喜欢这个公园"] * 60) + "。"
    clause_count = len(get_model_inputs(text, **chinese_options))
    expected = ", ".join(["yes"] * clause_count) + "."

    assert clause_count > 1
    assert translate_with_stub(text, "yes", **chinese_options) == expected


@pytest.mark.parametrize(
    ("languages", "text", "expected"),
    [
        ("en-zh", "He came. She left.", "好。好。"),
        ("en-ja", "<b>He came.</b> She left.", "<b>好。</b>好。"),
        ("en-zh", "He came.\nShe left.", "好。\n好。"),
        ("en-ko", "He came. She left.", "好。 好。"),
    ],
)
def test_space_is_removed_for_unspaced_target(languages, text, expected):
    assert translate_with_stub(text, "好。", languages=languages) == expected


@given(
    text=st.lists(st.sampled_from([*"他来。“”「」🎉a. \n饕", "<b>", "</b>", "<br>"])).map("".join)
)
def test_separators_only_add_spaces(chinese_options, text):
    source_parts = [
        part if isinstance(part, str) else text[slice(*part.source_span)]
        for part in preprocess_text(text, **chinese_options)
    ]

    assert "".join(source_parts).replace(" ", "") == text.replace(" ", "")
