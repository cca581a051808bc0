"""Progress reporting: a progress bar, a log and a plot of the learning curve."""

import sys
import time
from pathlib import Path
from typing import NoReturn

from matplotlib.figure import Figure
from tqdm import tqdm

from dragoman.zoo.training.outputs.checkpoint import TrainingCheckpoint

LOG_FILENAME = "train.log"
CURVE_FILENAME = "curve.png"


class ProgressReporter:
    """Reports a run's progress to stderr and to files in `run_directory`.

    Args:
        run_directory: Where the log and the plot are written.
        is_silent: Whether to discard all messages, as every rank but the leader does.
        is_quiet: Whether to write only to files.
    """

    def __init__(self, run_directory: Path, is_silent: bool, is_quiet: bool) -> None:
        self._run_directory = run_directory
        self._is_silent = is_silent
        self._is_quiet = is_quiet

    def log_message(self, message: str) -> None:
        if self._is_silent:
            return
        line = f"{time.strftime('%H:%M:%S')} {message}"
        if not self._is_quiet:
            tqdm.write(line, file=sys.stderr)
        with (self._run_directory / LOG_FILENAME).open("a", encoding="utf-8") as log_file:
            print(line, file=log_file)

    def create_progress_bar(self, completed_step_count: int, step_count: int) -> tqdm[NoReturn]:
        # With disable=None, tqdm shows the bar only on a terminal.
        is_disabled = True if self._is_silent or self._is_quiet else None
        return tqdm(
            initial=completed_step_count,
            total=step_count,
            unit=" steps",
            leave=False,
            disable=is_disabled,
        )

    def plot_learning_curve(self, checkpoint: TrainingCheckpoint) -> None:
        """Write a plot of the training loss and the validation BLEU against the step."""
        figure = Figure(figsize=(7, 5))
        loss_axes, bleu_axes = figure.subplots(2, sharex=True)
        loss_axes.plot(list(checkpoint.losses), list(checkpoint.losses.values()), ".-")
        loss_axes.set(ylabel="training loss per token")
        bleu_axes.plot(list(checkpoint.scores), list(checkpoint.scores.values()), "o-")
        bleu_axes.set(ylabel="validation BLEU", xlabel="step")
        figure.savefig(self._run_directory / CURVE_FILENAME)
