"""MiniLM on ONNX Runtime. It loads in a moment, so a whole grid of settings fits in a benchmark."""

import os
from typing import Any

import numpy
import onnxruntime
from tokenizers import Tokenizer


class Handler:
    def initialize(self, context: Any) -> None:
        files = context.model_yaml_config["handler"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
        self.session = onnxruntime.InferenceSession(files["model"], options)
        self.tokenizer = Tokenizer.from_file(files["tokenizer"])
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(256)

    def handle(self, batch: list[dict], context: Any) -> list[list[float]]:
        encoded = [self.tokenizer.encode(row["body"]) for row in batch]
        longest = max(map(len, encoded))
        for each in encoded:
            each.pad(longest)
        ids, mask = numpy.array([each.ids for each in encoded]), numpy.array([each.attention_mask for each in encoded])
        states, *_ = self.session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0})
        sums = (states * mask[..., None]).sum(axis=1)
        return (sums / numpy.linalg.norm(sums, axis=1, keepdims=True)).tolist()
