"""Hugging Face Transformers' `generate` on a T5 model: the oracle for an imported bundle."""

from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

TASK_PREFIX = "translate English to German: "


class TransformersBaseline:
    def __init__(
        self, model_name: str, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model_name)
        self._model: Any = AutoModelForSeq2SeqLM.from_pretrained(model_name, dtype=dtype).to(device)

    def generate_token_ids(
        self, lines: list[str], beam_size: int, batch_size: int = 32
    ) -> list[list[int]]:
        """Return each line's output ids, without BOS and EOS. Lines are batched by length."""
        sources = self.tokenizer([TASK_PREFIX + line for line in lines]).input_ids
        order = sorted(range(len(lines)), key=lambda index: len(sources[index]))
        eos_id = self.tokenizer.eos_token_id
        # Like Dragoman, stop when `beam_size` hypotheses have finished.
        beam_options = {"early_stopping": True} if beam_size > 1 else {}
        outputs = {}
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            batch = [sources[index] for index in indices]
            inputs = self.tokenizer.pad({"input_ids": batch}, return_tensors="pt")
            sequences = self._model.generate(
                **inputs.to(self._model.device),
                num_beams=beam_size,
                max_new_tokens=2 * inputs.input_ids.shape[1],
                **beam_options,
            )
            for index, (_, *tokens) in zip(indices, sequences.tolist(), strict=True):
                outputs[index] = tokens[: tokens.index(eos_id)] if eos_id in tokens else tokens
        return [outputs[index] for index in range(len(lines))]
