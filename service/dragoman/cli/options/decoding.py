"""The flags for decoding parameters, and their conversion to a `Decoding` message."""

from argparse import ArgumentParser, Namespace
from typing import Any, NamedTuple

from dragoman.cli.options.value_parsers import parse_int32, parse_seed, parse_utf8_text
from dragoman.client import Beam, Constraints, Exact, Greedy, Mbr, Sample, translate_request
from dragoman.client.requests import Strategy
from dragoman.errors import InvalidArgument
from dragoman.v1 import translation_pb2 as pb

# Keyword arguments of `add_argument`, by type of value.
INTEGER = {"type": parse_int32, "metavar": "N"}
SEED = {"type": parse_seed, "metavar": "N"}
FLOAT = {"type": float, "metavar": "X"}
TEXT = {"type": parse_utf8_text, "metavar": "TEXT"}
REPEATED_TEXT = {**TEXT, "action": "append"}
SWITCH = {"action": "store_const", "const": True}


class DecodingFlag(NamedTuple):
    """A flag that sets `field` of a proto message. Its value is None if it is omitted."""

    name: str
    field: str
    argparse_options: dict[str, Any]
    help: str


class FlagGroup(NamedTuple):
    """The flags of one proto message. A strategy's `name` is its value of --strategy."""

    name: str
    title: str
    flags: list[DecodingFlag]

    def get_destination(self, flag: DecodingFlag) -> str:
        """Return the attribute of the parsed options that holds the value of `flag`."""
        return f"{self.name}.{flag.field}"

    def read_fields(self, options: Namespace) -> dict[str, Any]:
        """Return the values of the flags that were given, by field name."""
        values = {flag.field: getattr(options, self.get_destination(flag)) for flag in self.flags}
        return {field: value for field, value in values.items() if value is not None}


BEAM_FLAGS = FlagGroup(
    "beam",
    "beam search",
    [
        DecodingFlag(
            "--beam-size",
            "size",
            INTEGER,
            "the number of hypotheses kept at each step: 1 to 1000 (default: 4)",
        ),
        DecodingFlag(
            "--length-penalty",
            "length_penalty",
            FLOAT,
            "rank by log-probability divided by length to the power X: 0 to 5 (default: 1)",
        ),
        DecodingFlag(
            "--n-best", "n_best", INTEGER, "the number of hypotheses that --json lists (default: 1)"
        ),
        DecodingFlag(
            "--gnmt-length",
            "gnmt_length",
            SWITCH,
            "apply the length penalty to (5 + length) / 6, as GNMT does",
        ),
        DecodingFlag(
            "--coverage-penalty",
            "coverage_penalty",
            FLOAT,
            "the weight (beta) of GNMT's coverage penalty: 0 to 5 (default: 0)",
        ),
        DecodingFlag(
            "--groups",
            "groups",
            INTEGER,
            "the number of groups in diverse beam search; must divide the beam size (default: 1)",
        ),
        DecodingFlag(
            "--diversity-penalty",
            "diversity_penalty",
            FLOAT,
            "the penalty for a token that an earlier group chose at the same step (default: 1)",
        ),
    ],
)
SAMPLE_FLAGS = FlagGroup(
    "sample",
    "sampling",
    [
        DecodingFlag(
            "--seed", "seed", SEED, "the random seed (default: chosen at random, and printed)"
        ),
        DecodingFlag(
            "--temperature", "temperature", FLOAT, "the softmax temperature: 0 to 10 (default: 1)"
        ),
        DecodingFlag("--top-k", "top_k", INTEGER, "sample only from the N most probable tokens"),
        DecodingFlag(
            "--top-p",
            "top_p",
            FLOAT,
            "sample only from the most probable tokens whose probabilities add up to X",
        ),
        DecodingFlag(
            "--epsilon", "epsilon", FLOAT, "never sample a token whose probability is below X"
        ),
        DecodingFlag(
            "--samples",
            "n",
            INTEGER,
            "the number of samples per sentence: 1 to 1000 (default: 1, or 32 for mbr)",
        ),
    ],
)
EXACT_FLAGS = FlagGroup(
    "exact",
    "exact search",
    [
        DecodingFlag(
            "--max-expansions",
            "max_expansions",
            INTEGER,
            "the maximum number of prefixes to expand per sentence (default: 50000)",
        ),
    ],
)
CONSTRAINT_FLAGS = FlagGroup(
    "constraints",
    "constraints",
    [
        DecodingFlag("--prefix", "prefix", TEXT, "force every output to start with TEXT"),
        DecodingFlag(
            "--require",
            "required",
            REPEATED_TEXT,
            "a phrase that every output must contain; repeatable",
        ),
        DecodingFlag(
            "--ban", "banned", REPEATED_TEXT, "a phrase that no output may contain; repeatable"
        ),
        DecodingFlag(
            "--no-repeat-ngram-size",
            "no_repeat_ngram_size",
            INTEGER,
            "forbid any sequence of N tokens from occurring twice in an output",
        ),
        DecodingFlag(
            "--repetition-penalty",
            "repetition_penalty",
            FLOAT,
            "multiply the log-probability of a repeated token by X: 1 to 10 (default: 1)",
        ),
    ],
)
STRATEGY_FLAG_GROUPS = (BEAM_FLAGS, SAMPLE_FLAGS, EXACT_FLAGS)


def add_decoding_arguments(parser: ArgumentParser) -> None:
    """Add the flags that `build_decoding` reads."""
    search_group = parser.add_argument_group("search")
    search_group.add_argument(
        "--strategy",
        type=str.lower,
        choices=["greedy", "beam", "sample", "exact", "mbr"],
        default="beam",
        help="the search strategy (default: beam). mbr is minimum Bayes risk reranking of samples, "
        "or of a beam's outputs if a beam search flag is given",
    )
    search_group.add_argument(
        "--min-length",
        type=parse_int32,
        metavar="TOKENS",
        help="the minimum output length: 0 to 512 (default: 1)",
    )
    search_group.add_argument(
        "--max-length",
        type=parse_int32,
        metavar="TOKENS",
        help="the maximum output length: 1 to 512 (default: derived from the source length)",
    )
    search_group.add_argument(
        "--exact-scores",
        action="store_const",
        const=True,
        help="compute logits over the full vocabulary instead of an approximate shortlist",
    )
    for flag_group in (*STRATEGY_FLAG_GROUPS, CONSTRAINT_FLAGS):
        argument_group = parser.add_argument_group(flag_group.title)
        for flag in flag_group.flags:
            destination = flag_group.get_destination(flag)
            argument_group.add_argument(
                flag.name, dest=destination, help=flag.help, **flag.argparse_options
            )


def build_decoding(options: Namespace) -> pb.Decoding:
    """Convert the decoding flags. Raises InvalidArgument if one does not apply to --strategy."""
    constraint_fields = CONSTRAINT_FLAGS.read_fields(options)
    request = translate_request(
        [],
        strategy=_build_strategy(options),
        min_length=options.min_length,
        max_length=options.max_length,
        constraints=Constraints(**constraint_fields) if constraint_fields else None,
        exact_scores=options.exact_scores,
    )
    return request.decoding


def reset_strategy_options(options: Namespace) -> None:
    """Unset every strategy-specific flag in `options`. Lengths and constraints are kept."""
    for flag_group in STRATEGY_FLAG_GROUPS:
        for flag in flag_group.flags:
            setattr(options, flag_group.get_destination(flag), None)


def _build_strategy(options: Namespace) -> Strategy:
    # The strategy removes the fields that it uses, and any that remain are an error.
    beam_fields = BEAM_FLAGS.read_fields(options)
    sample_fields = SAMPLE_FLAGS.read_fields(options)
    exact_fields = EXACT_FLAGS.read_fields(options)
    strategy: Strategy = Greedy()
    match options.strategy:
        case "beam":
            strategy = Beam(**_pop_all(beam_fields))
        case "sample":
            strategy = Sample(**_pop_all(sample_fields))
        case "exact":
            strategy = Exact(beam_size=beam_fields.pop("size", None), **_pop_all(exact_fields))
        case "mbr":
            n_best = beam_fields.pop("n_best", None)
            if beam_fields:
                strategy = Mbr(n_best=n_best, beam=Beam(**_pop_all(beam_fields)))
            else:
                strategy = Mbr(n_best=n_best, sample=Sample(**_pop_all(sample_fields)))
    _reject_unused_fields(BEAM_FLAGS, beam_fields, options.strategy)
    _reject_unused_fields(SAMPLE_FLAGS, sample_fields, options.strategy)
    _reject_unused_fields(EXACT_FLAGS, exact_fields, options.strategy)
    return strategy


def _pop_all(fields: dict[str, Any]) -> dict[str, Any]:
    popped_fields = fields.copy()
    fields.clear()
    return popped_fields


def _reject_unused_fields(
    flag_group: FlagGroup, unused_fields: dict[str, Any], strategy_name: str
) -> None:
    if flag_names := [flag.name for flag in flag_group.flags if flag.field in unused_fields]:
        raise InvalidArgument(
            f"does not apply to --strategy {strategy_name} with these flags", ", ".join(flag_names)
        )
