"""`dragoman score`: scores a parallel file by forced decoding, or reranks a Moses n-best list."""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from dragoman.cli.inputs.language_detection import detect_source_language
from dragoman.cli.inputs.n_best import NBestEntry, NBestList, parse_n_best_lists
from dragoman.cli.options import common
from dragoman.cli.progress import ProgressReporter
from dragoman.client import Candidate, Translator, chunking, score_request
from dragoman.config.limits import MAX_CANDIDATES_PER_SOURCE
from dragoman.errors import InvalidArgument
from dragoman.files.line_reader import read_all_lines, trim_and_check_line_counts
from dragoman.protocol.formatting import format_as_json, format_provenance, is_auto_language
from dragoman.v1 import translation_pb2 as pb

# Matches `InvalidArgument.field` for a source or a candidate of a Score request.
ITEM_FIELD_PATTERN = re.compile(
    r"items\[(?P<item_index>\d+)\]\.(?:source|candidates\[(?P<candidate_index>\d+)\])"
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--source", type=Path, metavar="FILE", required=True, help="source sentences, one per line"
    )
    input_group = parser.add_mutually_exclusive_group(required=True)
    input_group.add_argument(
        "--target",
        type=Path,
        metavar="FILE",
        help="one translation per source line; prints the log-probability of each",
    )
    input_group.add_argument(
        "--n-best",
        type=Path,
        metavar="FILE",
        help="an n-best list in Moses format; prints it reranked by the model",
    )
    common.add_model_selection_arguments(parser)
    common.add_encoding_argument(parser)
    output_group = parser.add_mutually_exclusive_group()
    output_group.add_argument(
        "--json",
        action="store_true",
        help="print one JSON object per source, with each token's log-probability",
    )
    output_group.add_argument(
        "--best",
        action="store_true",
        help="with --n-best, print only the best translation of each source",
    )
    parser.add_argument(
        "--alignment",
        action="store_true",
        help="with --json, add the word alignment that the model's attention gives",
    )
    parser.add_argument(
        "--length-penalty",
        type=float,
        metavar="X",
        help="rank by log-probability divided by length to the power X: 0 to 5 (default: 1)",
    )
    parser.add_argument(
        "--own-weight",
        type=float,
        metavar="X",
        help="the weight of the n-best list's original scores in the ranking: 0 to 1 (default: 0)",
    )
    common.add_client_arguments(parser)


def run(options: Namespace) -> None:
    _check_options(options)
    sources = read_all_lines(options.source, options.encoding)
    n_best_lists = _read_candidates(sources, options)
    with common.open_client(options) as client:
        if is_auto_language(options.source_language):
            template = _build_request([], [], options)
            options.source_language = detect_source_language(client, template, sources)
        _print_provenance(client, options)
        with ProgressReporter(len(sources)) as progress:
            for items in _score_in_chunks(client, sources, n_best_lists, options):
                lines = []
                for item in items:
                    index = progress.line_count
                    lines += _format_item(item, index, n_best_lists[index], options)
                    progress.record_line(item.flags)
                progress.write_output("".join(line + "\n" for line in lines))


def _check_options(options: Namespace) -> None:
    if options.alignment and not options.json:
        raise InvalidArgument("--alignment needs --json")
    if options.target and (options.own_weight is not None or options.best):
        raise InvalidArgument("--own-weight and --best need --n-best")
    if options.target and options.length_penalty is not None and not options.json:
        raise InvalidArgument("--length-penalty needs --n-best or --json")


def _read_candidates(sources: list[str], options: Namespace) -> list[NBestList]:
    """Return an n-best list per source. With --target, each list has one entry."""
    path = options.target or options.n_best
    lines = read_all_lines(path, options.encoding)
    if options.target:
        trim_and_check_line_counts([(options.source, sources), (path, lines)])
        return [[NBestEntry(line_number, text)] for line_number, text in enumerate(lines, 1)]
    try:
        n_best_lists = parse_n_best_lists(lines, len(sources))
        _check_n_best_lists(sources, n_best_lists, needs_scores=bool(options.own_weight))
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None
    return n_best_lists


def _check_n_best_lists(
    sources: list[str], n_best_lists: list[NBestList], needs_scores: bool
) -> None:
    for index, (source, entries) in enumerate(zip(sources, n_best_lists, strict=True)):
        if len(entries) > MAX_CANDIDATES_PER_SOURCE or (source.strip() and not entries):
            raise InvalidArgument(
                f"sentence {index} (they are numbered from 0) has {len(entries)} translations, "
                f"and needs 1 to {MAX_CANDIDATES_PER_SOURCE}"
            )
        for entry in entries:
            if needs_scores and entry.total_score is None:
                raise InvalidArgument(
                    f"line {entry.line_number} has no score, which --own-weight needs"
                )


def _print_provenance(client: Translator, options: Namespace) -> None:
    """Send an empty request, which validates the options, and print what it resolves them to."""
    response = client.send_score(_build_request([], [], options))
    method = "log-probability"
    if options.n_best:
        ranking = response.ranking
        method = f"length penalty {ranking.length_penalty:g}, own weight {ranking.own_weight:g}"
    print(format_provenance(response, method), file=sys.stderr)


def _build_request(
    sources: list[str], n_best_lists: list[NBestList], options: Namespace
) -> pb.ScoreRequest:
    def build_candidates(entries: NBestList) -> list[Candidate]:
        if not entries:  # A blank source has no entries, but a request needs a candidate.
            return [Candidate(text="", own_score=0 if options.own_weight else None)]
        return [
            Candidate(text=entry.text, own_score=entry.total_score if options.own_weight else None)
            for entry in entries
        ]

    return score_request(
        zip(sources, map(build_candidates, n_best_lists), strict=True),
        length_penalty=options.length_penalty,
        own_weight=options.own_weight,
        alignment=options.alignment,
        **common.get_model_selection(options),
    )


def _score_in_chunks(
    client: Translator, sources: list[str], n_best_lists: list[NBestList], options: Namespace
) -> Iterator[list[pb.ScoredItem]]:
    def score_chunk(chunk: slice) -> list[pb.ScoredItem]:
        try:
            request = _build_request(sources[chunk], n_best_lists[chunk], options)
            return list(client.send_score(request).items)
        except InvalidArgument as error:
            location = _locate_field(error.field, chunk.start, n_best_lists, options)
            raise InvalidArgument(error.description, location) from None

    lengths = (
        [len(source), *(len(entry.text) for entry in entries)]
        for source, entries in zip(sources, n_best_lists, strict=True)
    )
    return chunking.map_pipelined(score_chunk, chunking.chunk_score_items(lengths))


def _locate_field(
    field: str, chunk_start: int, n_best_lists: list[NBestList], options: Namespace
) -> str:
    """Return the file and line that a request's `field` came from, or else `field` itself."""
    match = ITEM_FIELD_PATTERN.match(field)
    if not match:
        return field
    source_index = chunk_start + int(match["item_index"])
    if match["candidate_index"] is None:
        return f"{options.source}: line {source_index + 1}"
    entry = n_best_lists[source_index][int(match["candidate_index"])]
    return f"{options.target or options.n_best}: line {entry.line_number}"


def _format_item(
    item: pb.ScoredItem, source_index: int, entries: NBestList, options: Namespace
) -> list[str]:
    """Return the output lines for one source."""
    if options.json:
        return [format_as_json(item)]
    if options.best:
        return [item.candidates[item.order[0]].text]
    if options.target:
        return [f"{item.candidates[0].log_probability:.6f}"]
    if not entries:
        return []
    lines = []
    for index in item.order:
        candidate = item.candidates[index]
        lines.append(
            entries[index].format_rescored_line(
                source_index, candidate.log_probability, candidate.score
            )
        )
    return lines
