"""`dragoman experiment`: analyzes a live A/B experiment from its metrics in Prometheus."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from dragoman.analysis.experiments.cohort_counts import fetch_experiment_counts
from dragoman.analysis.experiments.prometheus import PrometheusClient
from dragoman.analysis.experiments.significance import analyze_experiment
from dragoman.analysis.reports.experiment import build_experiment_report
from dragoman.cli.options import reporting
from dragoman.cli.options.value_parsers import parse_finite_float
from dragoman.errors import InvalidArgument
from dragoman.files.line_reader import read_all_lines
from dragoman.mt_metrics.bootstrap import SIGNIFICANCE_LEVEL

DEFAULT_PROMETHEUS_URL = "http://localhost:9090"
MIN_SIGNIFICANCE_LEVEL = 1e-6
MAX_SIGNIFICANCE_LEVEL = 0.5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="the experiment to analyze; optional if there is only one",
    )
    parser.add_argument(
        "--prometheus",
        metavar="URL",
        default=os.environ.get("DRAGOMAN_PROMETHEUS") or DEFAULT_PROMETHEUS_URL,
        help="the Prometheus server that scrapes the replicas "
        f"(default: $DRAGOMAN_PROMETHEUS, or {DEFAULT_PROMETHEUS_URL})",
    )
    parser.add_argument(
        "--prometheus-token-file",
        type=Path,
        metavar="FILE",
        help="send Prometheus the bearer token in FILE (default: $DRAGOMAN_PROMETHEUS_TOKEN)",
    )
    parser.add_argument(
        "--prometheus-ca",
        type=Path,
        metavar="FILE",
        help="verify Prometheus against the CA certificate in this PEM file",
    )
    parser.add_argument(
        "--version", help="the experiment version to analyze (default: the latest started)"
    )
    parser.add_argument(
        "--look-back",
        type=_parse_duration,
        default="90d",
        metavar="TIME",
        help="ignore the counts of replicas that stopped longer ago than TIME, such as 12h or 30d "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--level",
        type=_parse_significance_level,
        default=SIGNIFICANCE_LEVEL,
        metavar="X",
        help="the significance level: the maximum probability of naming a false winner "
        "(default: %(default)s)",
    )
    reporting.add_report_arguments(parser)


def run(options: Namespace) -> None:
    with reporting.open_result_writer(options) as writer:
        prometheus = PrometheusClient(
            options.prometheus,
            lookback_window=options.look_back,
            bearer_token=_read_bearer_token(options.prometheus_token_file),
            ca_path=options.prometheus_ca,
        )
        counts = fetch_experiment_counts(prometheus, options.name, options.version)
        result = analyze_experiment(counts, significance_level=options.level)
        writer.write_result(result, build_experiment_report(result))


def _read_bearer_token(path: Path | None) -> str:
    token = os.environ.get("DRAGOMAN_PROMETHEUS_TOKEN", "")
    if path:
        token = " ".join(read_all_lines(path, "utf-8"))
    if not re.fullmatch("[!-~]*", token.strip()):
        raise InvalidArgument("the Prometheus token must be one word of ASCII")
    return token.strip()


def _parse_duration(text: str) -> str:
    if not re.fullmatch("[1-9][0-9]*[smhdwy]", text):
        raise ArgumentTypeError(f"must be a number and a unit, such as 12h or 30d, not {text!r}")
    return text


def _parse_significance_level(text: str) -> float:
    level = parse_finite_float(text)
    if not MIN_SIGNIFICANCE_LEVEL <= level <= MAX_SIGNIFICANCE_LEVEL:
        raise ArgumentTypeError(
            f"must be from {MIN_SIGNIFICANCE_LEVEL:f} to {MAX_SIGNIFICANCE_LEVEL}, not {text}"
        )
    return level
