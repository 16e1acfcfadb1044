import logging
from typing import Literal

import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# Or the server's log gets a progress bar, and a line for each file that the hub is asked for.
disable_progress_bar()
for client in ("httpx", "httpx2"):
    logging.getLogger(client).setLevel(logging.WARNING)


class Review(BaseModel):
    text: str = Field(min_length=1, examples=["A warm and funny film."])


class Verdict(BaseModel):
    label: Literal["POSITIVE", "NEGATIVE"]
    score: float


class Sentiment:
    """Says whether an English text is positive or negative, with DistilBERT."""

    def load(self, context):
        gpu = context.system_properties["gpu_id"]
        self.device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL).to(self.device).eval()

    @torch.inference_mode()
    def predict_batch(self, reviews: list[Review]) -> list[Verdict]:
        texts = [review.text for review in reviews]
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self.device)
        scores, classes = self.model(**tokens).logits.softmax(dim=-1).max(dim=-1)
        labels = [self.model.config.id2label[each] for each in classes.tolist()]
        return [Verdict(label=label, score=score) for label, score in zip(labels, scores.tolist(), strict=True)]
