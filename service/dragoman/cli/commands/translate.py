"""`dragoman translate`: streams arguments, a file or standard input through a model."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from operator import attrgetter
from pathlib import Path

from dragoman.cli.inputs.glossary import read_glossary
from dragoman.cli.inputs.language_detection import detect_source_language, peek_texts
from dragoman.cli.inputs.source_text import (
    TextBatches,
    VerbatimLine,
    open_text_batches,
    resolve_input_format,
)
from dragoman.cli.options import common, decoding
from dragoman.cli.options.value_parsers import parse_utf8_text
from dragoman.cli.progress import ProgressReporter
from dragoman.client import Translator, chunking, translate_request
from dragoman.config.limits import MAX_MESSAGE_BYTES, MAX_TEXT_CHARACTERS
from dragoman.errors import DragomanError, InvalidArgument
from dragoman.files.atomic_write import open_output
from dragoman.files.line_reader import OversizedLine
from dragoman.protocol.error_details import convert_error_to_proto
from dragoman.protocol.formatting import (
    format_as_json,
    format_flag,
    format_provenance,
    format_search_method,
    is_auto_language,
)
from dragoman.v1 import translation_pb2 as pb

QUALITY_FLAGS_BY_NAME = {
    format_flag(flag).replace(" ", "-"): flag for flag in pb.Flag.values() if flag
}
FAIL_ON_CHOICES = ("any", *QUALITY_FLAGS_BY_NAME)
EXIT_FLAGGED = 3
MESSAGE_OVERHEAD_BYTES = 64  # Field tags and lengths.
OVERSIZED_DESCRIPTION = (
    f"the text exceeds the limit of {MAX_TEXT_CHARACTERS} characters or {MAX_MESSAGE_BYTES} bytes"
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "texts",
        nargs="*",
        metavar="TEXT",
        type=parse_utf8_text,
        help="texts to translate (default: read --input, or else standard input)",
    )
    parser.add_argument(
        "-i",
        "--input",
        type=Path,
        metavar="FILE",
        help="the plain text or HTML file to translate; - is standard input",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write to FILE, which is replaced only if the whole input is translated "
        "(default: standard output)",
    )
    common.add_model_selection_arguments(parser)
    common.add_encoding_argument(parser)
    output_group = parser.add_mutually_exclusive_group()
    output_group.add_argument(
        "--json", action="store_true", help="print each translation as a JSON object"
    )
    output_group.add_argument(
        "--partial",
        action="store_true",
        help="stream the output: print each word as soon as it can no longer change",
    )
    parser.add_argument(
        "--token-scores", action="store_true", help="with --json, add each token's log-probability"
    )
    parser.add_argument(
        "--alignment",
        action="store_true",
        help="with --json, add the word alignment that the model's attention gives",
    )
    parser.add_argument(
        "--fail-on",
        type=_parse_quality_flags,
        action="extend",
        default=[],
        metavar="FLAG,...",
        help=f"exit with status {EXIT_FLAGGED} if a translation has one of the listed quality "
        f"flags. The choices are: {', '.join(FAIL_ON_CHOICES)}",
    )
    text_group = parser.add_argument_group(
        "text layer", "Preprocessing and postprocessing, such as sentence splitting and markup."
    )
    text_group.add_argument(
        "--raw",
        action="store_true",
        help="bypass the text layer, and pass each line to the model unchanged",
    )
    text_group.add_argument(
        "--format",
        type=str.lower,
        choices=["text", "html"],
        help="the input format (default: html for a file with an HTML extension, otherwise text)",
    )
    text_group.add_argument(
        "--splitting",
        type=str.lower,
        choices=["sentences", "wrapped", "none"],
        help="how to segment the input: sentences splits each line into sentences, wrapped also "
        "lets a sentence span lines, and none keeps each line whole (default: sentences)",
    )
    text_group.add_argument(
        "--glossary",
        type=Path,
        metavar="FILE",
        help="a CSV or TSV file of source terms and their required translations; a term with no "
        "translation is left untranslated",
    )
    decoding.add_decoding_arguments(parser)
    common.add_client_arguments(parser)


def run(options: Namespace) -> int:
    # Every request is a copy of this template with its own texts.
    template = translate_request(
        [],
        token_scores=options.token_scores,
        alignment=options.alignment,
        raw=options.raw,
        format=resolve_input_format(options),
        splitting=options.splitting,
        **common.get_model_selection(options),
    )
    template.decoding.CopyFrom(decoding.build_decoding(options))
    with ExitStack() as stack:
        is_html = template.format == pb.FORMAT_HTML
        batches, total_line_count = open_text_batches(options, is_html, stack)
        output = stack.enter_context(open_output(options.output))
        client = stack.enter_context(common.open_client(options))
        if is_auto_language(template.source_language):
            first_texts, batches = peek_texts(batches)
            template.source_language = detect_source_language(client, template, first_texts)
        _complete_template(template, client, options)

        is_interactive = bool(options.texts) or (options.input is None and sys.stdin.isatty())
        is_quiet = is_interactive or options.partial
        progress = stack.enter_context(ProgressReporter(total_line_count, is_quiet, output))
        pending_chunks: deque[list[str]] = deque()
        requests = _iter_requests(
            batches, template, pending_chunks, is_one_text_per_request=options.partial
        )
        items = stack.enter_context(closing(client.stream(requests, partial=options.partial)))
        rejected_count = 0
        for item in items:
            rejected_count += _write_item(item, pending_chunks, options, progress)
        if rejected_count:
            effect = f"; {options.output} was not written" if options.output else " and left empty"
            raise InvalidArgument(
                f"{rejected_count} of {progress.line_count} lines were rejected{effect}"
            )
    return EXIT_FLAGGED if any(progress.flag_counts[flag] for flag in options.fail_on) else 0


def _parse_quality_flags(text: str) -> list[pb.Flag.ValueType]:
    """Parse the value of --fail-on, accepting spellings such as "cut-off" and "FLAG_CUT_OFF"."""
    names = {
        re.sub("[ _]", "-", name.strip().lower()).removeprefix("flag-") for name in text.split(",")
    }
    if unknown_names := names.difference(FAIL_ON_CHOICES):
        raise ArgumentTypeError(
            f"{min(unknown_names)!r} is not one of: {', '.join(FAIL_ON_CHOICES)}"
        )
    return [flag for name, flag in QUALITY_FLAGS_BY_NAME.items() if name in names or "any" in names]


def _complete_template(
    template: pb.TranslateRequest, client: Translator, options: Namespace
) -> None:
    """Validate `template` with a dry run, and add the glossary and the resolved defaults to it.

    An invalid model or setting is thus reported before the command blocks on input. Also prints the
    provenance line, and sets `options.raw` to whether the server bypasses the text layer.
    """
    response = client.send(template)
    if options.glossary:
        languages = response.source_language, response.target_language
        for source, target in read_glossary(options.glossary, options.encoding, languages).items():
            template.glossary.add(source=source, target=target)
        client.send(template)
    has_several_outputs = chunking.count_outputs_per_segment(response.decoding) > 1
    if not options.json and (has_several_outputs or options.token_scores or options.alignment):
        raise InvalidArgument(
            "--n-best, --samples, --token-scores and --alignment need --json: "
            "plain output has one line of text per input line"
        )
    print(format_provenance(response, format_search_method(response)), file=sys.stderr)
    template.decoding.CopyFrom(response.decoding)  # All requests then share one random seed.
    template.brief = not options.json
    options.raw = response.raw


def _iter_requests(
    batches: TextBatches,
    template: pb.TranslateRequest,
    pending_chunks: deque[list[str]],
    is_one_text_per_request: bool,
) -> Iterator[pb.TranslateRequest]:
    """Yield the requests for `batches`, appending each request's texts to `pending_chunks`."""
    max_text_bytes = MAX_MESSAGE_BYTES - MESSAGE_OVERHEAD_BYTES - template.ByteSize()
    for batch in batches:
        for chunk in chunking.chunk_texts(batch, template.decoding, is_one_text_per_request):
            texts = [
                OversizedLine() if len(text.encode()) > max_text_bytes else text
                for text in batch[chunk]
            ]
            pending_chunks.append(texts)
            sent_texts = ["" if isinstance(text, VerbatimLine) else text for text in texts]
            request = pb.TranslateRequest(texts=sent_texts)
            request.MergeFrom(template)
            yield request


def _list_translations(
    item: pb.TranslateStreamResponse, sources: list[str], line_number: int
) -> list[pb.Translation]:
    """Return a translation, which may be an error, for each of the `sources` of a finished item.

    Raises:
        DragomanError: If the item failed with any status but INVALID_ARGUMENT, or has several
            texts. The options are already validated, so that status rejects an item's only text.
    """
    if item.HasField("error"):
        if item.error.status != "INVALID_ARGUMENT" or len(sources) > 1:
            raise DragomanError(f"stopped at line {line_number}: {item.error.message}")
        return [_create_rejection(item.error.description or item.error.message)]
    return [
        _create_rejection(OVERSIZED_DESCRIPTION)
        if isinstance(source, OversizedLine)
        else translation
        for source, translation in zip(sources, item.response.translations, strict=True)
    ]


def _create_rejection(description: str) -> pb.Translation:
    return pb.Translation(error=convert_error_to_proto(InvalidArgument(description, "texts[0]")))


def _write_item(
    item: pb.TranslateStreamResponse,
    pending_chunks: deque[list[str]],
    options: Namespace,
    progress: ProgressReporter,
) -> int:
    """Write one stream response, and return how many of its texts were rejected."""
    if item.HasField("partial"):
        progress.write_output(_format_plain_text(item.partial.text, options.raw))
        return 0
    sources = pending_chunks.popleft()
    translations = _list_translations(item, sources, line_number=progress.line_count + 1)
    fragments = []
    rejected_count = 0
    for source, translation in zip(sources, translations, strict=True):
        is_verbatim = isinstance(source, VerbatimLine)
        if is_verbatim:
            translation.text = source
        if translation.HasField("error"):
            rejected_count += 1
            _set_error_line(translation.error, progress.line_count + 1)
            progress.print_warning(translation.error.message)
        for line_flags in _group_flags_by_line(source, translation):
            progress.record_line(line_flags)
        if options.json:
            fragments.append(format_as_json(translation))
        elif is_verbatim or not options.partial:
            fragments.append(_format_plain_text(translation.text, options.raw))
        fragments.append("\n")
    progress.write_output("".join(fragments))
    return rejected_count


def _set_error_line(error: pb.Error, line_number: int) -> None:
    """Name the text by its line number, as its index in a request means nothing to the user."""
    if error.field.startswith("texts["):
        error.field = f"line {line_number}"
        error.message = f"{error.field}: {error.description}"


def _group_flags_by_line(source: str, translation: pb.Translation) -> list[set[pb.Flag.ValueType]]:
    """Return the flags of each line of `source`. A segment's flags go to its first line."""
    flags_by_line: list[set[pb.Flag.ValueType]] = [set() for _ in range(source.count("\n") + 1)]
    line_index = 0
    cursor = 0
    segments = [*translation.segments, *translation.passed_through]
    for segment in sorted(segments, key=attrgetter("source_start")):
        line_index += source.count("\n", cursor, segment.source_start)
        cursor = segment.source_start
        flags_by_line[line_index].update(segment.flags)
    return flags_by_line


def _format_plain_text(text: str, is_raw: bool) -> str:
    """Remove a raw model's line breaks, which would misalign every later line."""
    return re.sub("[\r\n]", " ", text) if is_raw else text
