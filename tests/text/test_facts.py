"""Tests of fact parsing, formatting and verification, with a stub in place of the model."""

from decimal import Decimal

import pytest
from babel.numbers import format_decimal
from hypothesis import given
from hypothesis import strategies as st

from dragoman.text.facts.conventions import get_locale_conventions
from dragoman.text.facts.formatting import format_fact
from dragoman.text.facts.parser import find_facts
from dragoman.text.facts.verification import verify_facts
from support.stub_translator import get_model_inputs, translate_with_stub


def verify_translation(source, output, languages="en-de"):
    source_conventions, target_conventions = map(get_locale_conventions, languages.split("-"))
    facts = find_facts(source, source_conventions)
    return verify_facts(facts, source, output, source_conventions, target_conventions)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("It began at 11:30 p.m.", "It began at 23:30."),
        ("It began at 12:15 a.m. on Monday.", "It began at 0:15 on Monday."),
        ("Lunch is at 12pm", "Lunch is at 12:00"),
        ("We open from 9 to 5 PM.", "We open from 9:00 to 17:00."),
        ("We open 9-11 pm.", "We open 21:00-23:00."),
        ("We sent seventy-six boxes.", "We sent 76 boxes."),
        ("It has two hundred and fifty-eight seats.", "It has 258 seats."),
        ("It is the twenty-first century.", "It is the 21st century."),
        ("It was in nineteen eighty-four.", "It was in 1984."),
        ("Come at half past three.", "Come at 3:30."),
        ("Come at a quarter to 1 pm.", "Come at 12:45."),
        ("It fell last quarter to 5 percent.", "It fell last quarter to 5 percent."),
        ("It fell to -.25 today.", "It fell to -0.25 today."),
        ("I am one of twenty, or two million.", "I am one of twenty, or two million."),
        ("It costs ₹1,500.50 today.", "It costs <x0> today."),
    ],
)
def test_preprocessor_simplifies_or_masks_facts(source, expected):
    assert get_model_inputs(source) == [expected]


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("It is -$25.50.", "Es sind 25,50 $.", "Es sind -25,50 $."),
        ("It is -5 today.", "Heute - 5.", "Heute -5."),
        ("Total: 12,480.75", "Summe: 12,480.75", "Summe: 12.480,75"),
        ("It costs $1,299.", "Es kostet $1,299.", "Es kostet 1.299 $."),
        ("It costs $5.50 now.", "Es kostet nun $5,50.", "Es kostet nun 5,50 $."),
        ("It rose by 3.5%.", "Es stieg um 35%.", "Es stieg um 3,5%."),
        ("We had 5,000 dogs.", "Wir hatten 5 Hunde.", "Wir hatten 5.000 Hunde."),
        ("It is 900 square feet.", "Es sind 900 Quadratmeter.", "Es sind 900 Quadratfuß."),
        ("A 50-yard line.", "Eine 50-Meter-Linie.", "Eine 50-Yards-Linie."),
        ("It is five miles.", "Es sind acht Kilometer.", "Es sind 5 Meilen."),
        ("It is 50 miles (80 km).", "Es sind 80 km (80 km).", "Es sind 50 Meilen (80 km)."),
        ("It is 70 degrees F.", "Es sind 70 °C.", "Es sind 70 Grad Fahrenheit."),
        ("It is CA$40.", "Es sind 40 US-Dollar.", "Es sind 40 CA$."),
        ("It is 40 Canadian dollars.", "Es sind 40 Dollar.", "Es sind 40 Kanadische Dollar."),
        ("It is 40 rupees.", "Es sind 40 Euro.", "Es sind 40 Rupien."),
        ("It is 40 dollars.", "Es sind 40 Euro.", "Es sind 40 Dollar."),
        ("A sixty-foot long wall.", "Eine 60 Meter lange Wand.", "Eine 60 Fuß lange Wand."),
        ("It is $5 billion.", "Es sind 5 Billionen Dollar.", "Es sind 5 Milliarden Dollar."),
        ("It is £350m.", "Es sind 350 Pfund.", "Es sind 350 Millionen Pfund."),
        ("We open at 8 pm.", "Wir öffnen um 8 Uhr morgens.", "Wir öffnen um 20:00 Uhr."),
        ("We open at 12:30 a.m.", "Wir öffnen um 12:30 Uhr.", "Wir öffnen um 0:30 Uhr."),
        ("We open at 12 a.m.", "Wir öffnen um 0:0 Uhr.", "Wir öffnen um 0:00 Uhr."),
        ("We open at 9:05 am.", "Wir öffnen um 9:5 Uhr.", "Wir öffnen um 9:05 Uhr."),
        ("It rang at 11:59:30 PM.", "Es war 23:59 Uhr.", "Es war 23:59:30 Uhr."),
        ("It costs ₹1,500.50.", "Es kostet <x0>.", "Es kostet 1.500,50 ₹."),
    ],
)
def test_postprocessor_repairs_incorrect_fact(source, output, expected):
    assert translate_with_stub(source, output) == expected


@pytest.mark.parametrize(
    ("languages", "source", "output"),
    [
        ("en-de", "It cost 1,250.50 in 2010.", "Es kostete 2010 1.250,50."),
        ("en-de", "We had 5 dogs at 9:30 pm.", "Um 21.30 Uhr hatten wir fünf."),
        ("en-de", "We come at 9:30 pm.", "Wir kommen um 21 Uhr 30."),
        ("en-de", "We come at 8 pm.", "Wir kommen um 8 Uhr abends."),
        ("en-de", "We come at 8.", "Wir kommen um 8 Uhr."),
        ("en-de", "We work 9 am to 5 pm.", "Wir arbeiten von 9 bis 17 Uhr."),
        ("en-de", "It was in the 1990s.", "Es war in den 90ern."),
        ("en-de", "It was on May 12, 2020.", "Es war am 12.05.2020."),
        ("en-de", "They won 3-10.", "Sie gewannen 3:10."),
        ("en-de", "A 5-year-old won.", "Ein Fünfjähriger gewann."),
        ("en-de", "The two men left.", "Die beiden Männer gingen."),
        ("en-de", "It is $5 to $10 million.", "Es sind 5 bis 10 Millionen Dollar."),
        ("en-de", "It is 5 to 10 million.", "Es sind 5 Millionen bis 10 Millionen."),
        ("en-de", "It is 1,500 million.", "Es sind 1,5 Mrd."),
        ("en-de", "Half a million came.", "500.000 kamen."),
        ("en-de", "It is ten degrees below zero.", "Es sind -10 Grad."),
        ("en-de", "Read pages 5 -10.", "Lies die Seiten 5 bis 10."),
        ("en-de", "They won 3 cups.", "Sie gewannen 3 Pokale."),
        ("en-de", "It weighs 8 pounds and costs 9 pounds.", "Es wiegt 8 Pfund und kostet 9 £."),
        ("en-de", "It rang at 11:59:30 PM.", "Es klingelte um 23:59:30 Uhr."),
        ("en-de", 'It is 27" wide.', "Es ist 27 Zoll breit."),
        ("en-de", 'He said "take 27" to me.', "Er sagte „nimm 27“ zu mir."),
        ("en-de", "It is 25 Czech crowns.", "Es sind 25 tschechische Kronen."),
        ("en-de", "Try Groups 2.0 now.", "Teste jetzt Groups 2.0."),
        ("en-fr", "It is $1,250.50 at 8 pm.", "C'est 1 250,50 $ à 20 heures."),
        ("en-fr", "We sent seventy-six at 8:30 pm.", "On en a envoyé soixante-seize à 20h30."),
        ("de-en", "Wir kommen um 13 Uhr.", "We come at 1 p.m."),
        ("de-en", "Die Stadt hat 25.000 Einwohner.", "The city has 25,000 inhabitants."),
        ("zh-en", "有70亿人。", "There are 7 billion people."),
        ("zh-en", "有1亿2000万人。", "There are 120 million people."),
        ("und-en", "Son 1.250,50.", "It is 1,250.50."),
    ],
)
def test_verify_facts_accepts_correct_translation(languages, source, output):
    result = verify_translation(source, output, languages)
    assert result.error_count == 0
    assert result.style_edits == []


@pytest.mark.parametrize(
    ("languages", "source", "output", "expected"),
    [
        ("zh-en", "有70亿人。", "There are 70 billion people.", "7 billion"),
        ("de-en", "Wir kommen um 13 Uhr.", "We come at 1 a.m. today.", "1:00\u202fPM"),
        ("de-en", "Es kostet 25.000 €.", "It costs €25.", "€25,000"),
        ("en-fr", "It is 3.5 miles.", "C'est 3,5 kilomètres.", "3,5 miles"),
    ],
)
def test_verify_facts_formats_repair_for_target_language(languages, source, output, expected):
    result = verify_translation(source, output, languages)
    assert [edit.replacement for edit in result.repair_edits] == [expected]


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("We had 5 dogs.", "Wir hatten 6 Hunde."),
        ("We had five dogs.", "Wir hatten sechs Hunde."),
        ("We sent seventy-six.", "Wir schickten siebzig."),
        ("It rose in 2010.", "Es stieg damals."),
        ("It rose then.", "Es stieg 2010."),
        ("They spent 5 million.", "Sie gaben 5 Millionen Euro aus."),
        ("It has 40 acres.", "Es hat 40 Felder."),
        ("It weighs 30 lbs and costs £9.", "Es sind 30 LKWs für 9 Pfund."),
        ("It rose 2 percentage points.", "Es stieg um 2 Prozent."),
        ("We walked a few miles.", "Wir gingen einige Kilometer."),
        ("It is due on 03/04/2021.", "Es ist am 03.04.2021 fällig."),
        ('It is 27" wide.', "Es ist 27 breit."),
        ("Come at half past three.", "Komm um halb drei."),
        ("Call agent 007.", "Ruf Agent 7 an."),
        ("Of them, 23 came.", "Davon kamen 23:00."),
        ("Of them, 41 came.", "Davon kamen 41:05."),
        ("It was 20 degrees Celsius at 9:48 am.", "Es waren 20 9:48 Uhr Grad Celsius."),
        ("It was CHF 247, after €578.", "Es waren CHF 247 € nach 578."),
        ("It was €949, after HK$18.", "Es waren 949, nach 18 HK$ Euro."),
        ("We lost 5 goats.", "Wir verloren -5 Ziegen."),
    ],
)
def test_verify_facts_reports_irreparable_error(source, output):
    result = verify_translation(source, output)
    assert result.missing_facts or result.hallucinated_facts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,299", "1.299"),
        ("$1,299.50\t-0.5\t12,480.75", "1.299,50 $\t-0,5\t12.480,75"),
        ("1.250", "1,250"),
        ("3.5", "3.5"),
        ("1.2.3 2027 192.168.0.1", "1.2.3 2027 192.168.0.1"),
    ],
)
def test_standalone_number_is_localized_if_it_could_be_misread(text, expected):
    assert translate_with_stub(text) == expected


def test_number_inside_markup_is_localized_in_place():
    assert translate_with_stub("<td>&euro;1,299.50</td>", is_html=True) == "<td>&euro;1.299,50</td>"


def test_glossary_term_takes_precedence_over_a_unit():
    translation = translate_with_stub(
        "It is 5 miles.", "Es sind 5 <x0>.", glossary={"miles": "Landmeilen"}
    )
    assert translation == "Es sind 5 Landmeilen."


LANGUAGES = st.sampled_from(["en", "de", "de_CH", "fr", "es", "ro", "ru", "zh"])


@given(st.decimals(-(10**9), 10**9, places=3), LANGUAGES, LANGUAGES)
def test_format_fact_preserves_value_across_languages(value, source_language, target_language):
    target_conventions = get_locale_conventions(target_language)
    source_text = format_decimal(value, locale=source_language)

    [source_fact] = find_facts(source_text, get_locale_conventions(source_language))
    target_text = format_fact(source_fact, target_conventions)
    [target_fact] = find_facts(target_text, target_conventions)

    assert source_fact.value == target_fact.value == Decimal(value)


FRAGMENTS = st.sampled_from(
    [
        *"0159-+.,:/$€%°'  ",
        " pm",
        " million",
        " miles",
        " km",
        " and ",
        "twenty",
        "one",
        " Uhr",
        "k",
    ]
)
FACT_LIKE_TEXTS = st.lists(FRAGMENTS, min_size=1, max_size=14).map("".join)


@given(FACT_LIKE_TEXTS, FACT_LIKE_TEXTS)
def test_verify_facts_edits_never_overlap(source, output):
    result = verify_translation(source, output)
    spans = sorted(edit[:2] for edit in result.repair_edits + result.style_edits)
    offsets = [offset for span in spans for offset in span]
    assert offsets == sorted(offsets)


@given(FACT_LIKE_TEXTS)
def test_verify_facts_accepts_identical_text_in_same_language(text):
    assert verify_translation(text, text, "en-en").error_count == 0
