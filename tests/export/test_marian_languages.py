"""The language tags of OPUS-MT models, from their configuration to a request's token."""

from types import SimpleNamespace

import pytest

from dragoman.bundle import tasks
from dragoman.bundle.tasks import TaskQuery, require_task
from dragoman.export.importers.marian_languages import infer_language_pairs
from dragoman.mt_metrics.bleu_chrf import score_system

CHINESE_CODES = "yue cmn_Hant cmn cmn_Hans lzh_Hans"


@pytest.fixture
def select_pair(monkeypatch):
    """A function that returns the pair that a request selects from a model's names and tokens."""
    monkeypatch.setattr(tasks, "_encode_prefix", lambda bundle, text: [])

    def select_pair(source_names, target_names, codes, query):
        pairs = infer_language_pairs(
            source_names, target_names, [f">>{code}<<" for code in codes.split()]
        )
        bundle = SimpleNamespace(name="opus", manifest=SimpleNamespace(languages=pairs, tasks={}))
        return require_task(bundle, query).language_pair

    return select_pair


@pytest.mark.parametrize(
    ("target_names", "codes", "requested_target", "expected_prefix"),
    [
        ("zho", CHINESE_CODES, "", ">>cmn_Hans<<"),
        ("zho", CHINESE_CODES, "zh", ">>cmn_Hans<<"),
        ("zho", CHINESE_CODES, "zh-CN", ">>cmn_Hans<<"),
        ("zho", CHINESE_CODES, "zh-TW", ">>cmn_Hant<<"),
        ("zho", CHINESE_CODES, "zh-Hant-HK", ">>cmn_Hant<<"),
        ("zho", CHINESE_CODES, "cmn_Hant", ">>cmn_Hant<<"),
        ("zho", CHINESE_CODES, "yue", ">>yue<<"),
        ("pt", "por pob", "pt-BR", ">>pob<<"),
        ("pt", "pob por", "pt", ">>por<<"),
        ("pt", "pob por", "pt-PT", ">>por<<"),
        ("roa", "mol ron", "ro", ">>ron<<"),
        ("roa", "ron mol", "ro-MD", ">>mol<<"),
        ("sla", "srp_Latn srp_Cyrl", "sr", ">>srp_Cyrl<<"),
        ("mul", "deu tgl_Latn", "tl", ">>tgl_Latn<<"),
        ("tl", "", "tl", ""),
        ("tl", "", "fil", ""),
        ("swc", "", "swc", ""),
        ("gmq", "nno nob", "no", ">>nob<<"),
    ],
)
def test_target_selects_its_token(
    select_pair, target_names, codes, requested_target, expected_prefix
):
    pair = select_pair("en", target_names, codes, TaskQuery("en", requested_target))

    assert pair.prefix == expected_prefix


@pytest.mark.parametrize("source_names", ["roa", "ROMANCE", "mul", "fra+spa"])
def test_group_of_sources_accepts_a_member(select_pair, source_names):
    assert select_pair(source_names, "eng", "", TaskQuery("fr", "en")).target == "en"


@pytest.mark.parametrize("requested_target", ["", "cmn_Hans", "yue"])
def test_chinese_target_selects_the_chinese_bleu_tokenizer(select_pair, requested_target):
    pair = select_pair("eng", "zho", CHINESE_CODES, TaskQuery("en", requested_target))

    bleu_signature, _ = score_system(["他来了"], [["他来了"]], pair.target).signatures

    assert "tok:zh" in bleu_signature
