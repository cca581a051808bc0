"""Runs preprocessing and postprocessing around a stub model, whose output the test controls."""

from functools import cache

from dragoman.bundle.manifest import LanguagePair
from dragoman.bundle.registry import BundleRegistry
from dragoman.bundle.tasks import TaskQuery, require_task
from dragoman.decoding.params import DecodingParams
from dragoman.decoding.results import Hypothesis
from dragoman.text.postprocess.postprocessor import Postprocessor
from dragoman.text.preprocess.glossary import GlossaryTerm
from dragoman.text.preprocess.preprocessor import PreprocessOptions, Preprocessor
from dragoman.text.tokenization import detokenize_hypothesis


@cache
def load_transformer():
    """Return the built-in transformer's bundle and its default task."""
    bundle = BundleRegistry().get_bundle("transformer")
    return bundle, require_task(bundle, TaskQuery())


def get_bundle_and_task(languages="en-de", bundle=None):
    """Return `bundle`, by default the transformer, with a task for the pair `languages`."""
    default_bundle, task = load_transformer()
    source, target = languages.split("-")
    language_pair = LanguagePair(source=source, target=target)
    return bundle or default_bundle, task._replace(language_pair=language_pair)


def preprocess_text(text, glossary=None, languages="en-de", bundle=None, **preprocess_options):
    """Return the segments and literals of `text`. `glossary` maps source terms to targets."""
    terms = [GlossaryTerm(source, target) for source, target in (glossary or {}).items()]
    bundle, task = get_bundle_and_task(languages, bundle)
    options = PreprocessOptions(glossary=terms, **preprocess_options)
    return list(Preprocessor(bundle, task, options).preprocess_text(text, field="text"))


def get_segments(text, **preprocess_options):
    """Return the parts of `text` that go to the model."""
    parts = preprocess_text(text, **preprocess_options)
    return [part for part in parts if not isinstance(part, str)]


def get_model_inputs(text, **preprocess_options):
    """Return the text of each segment, as the model gets it."""
    return [segment.text for segment in get_segments(text, **preprocess_options)]


def postprocess_output(segment, model_output, languages="en-de", tagged_phrase_translations=None):
    """Return the translation of `segment`, given that the model generated `model_output`.

    `tagged_phrase_translations` maps a source phrase to the model's translation of it in isolation.
    """
    bundle, task = get_bundle_and_task(languages)
    tokens = bundle.tokenizer.encode(model_output)[:-1]
    hypothesis = Hypothesis(tokens, log_probability=-1, score=-1, is_truncated=False)
    output = detokenize_hypothesis(hypothesis, segment.text, bundle)
    translations_by_span = {
        (start, end): (tagged_phrase_translations or {}).get(segment.text[start:end], "")
        for start, end in segment.find_tagged_phrase_spans()
    }
    postprocessor = Postprocessor(bundle, task, DecodingParams())
    return postprocessor.postprocess_output(output, segment, translations_by_span)[0].text


def translate_with_stub(
    text, stub_model=str, languages="en-de", tagged_phrase_translations=None, **preprocess_options
):
    """Translate `text` with `stub_model`, which by default copies its input.

    `stub_model` is a function from the model input to its output, or one output for all segments.
    """
    translated_parts = []
    for part in preprocess_text(text, languages=languages, **preprocess_options):
        if isinstance(part, str):
            translated_parts.append(part)
            continue
        model_output = stub_model(part.text) if callable(stub_model) else stub_model
        translation = postprocess_output(part, model_output, languages, tagged_phrase_translations)
        translated_parts.append(translation)
    return "".join(translated_parts)
