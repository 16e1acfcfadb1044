"""Says whether an English text is positive or negative, with DistilBERT. It runs on TorchServe too."""

import json
import logging

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
USAGE = 'Send JSON such as {"text": "A fine film."}, or the text itself in UTF-8.'

# Or the server's log gets a progress bar, and a line for each file that the hub is asked for.
disable_progress_bar()
for client in ("httpx", "httpx2"):
    logging.getLogger(client).setLevel(logging.WARNING)


class SentimentHandler:
    def initialize(self, context):
        gpu = context.system_properties.get("gpu_id")
        self.device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL).to(self.device).eval()

    def handle(self, batch, context):
        texts = [read_text(row) for row in batch]
        answers = iter(self.classify([text for text in texts if text]))
        # Raising would fail the whole batch, and with it other callers' requests.
        return [next(answers) if text else refuse(context, index) for index, text in enumerate(texts)]

    @torch.inference_mode()
    def classify(self, texts):
        if not texts:
            return []
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self.device)
        scores, classes = self.model(**tokens).logits.softmax(dim=-1).max(dim=-1)
        labels = [self.model.config.id2label[each] for each in classes.tolist()]
        return [{"label": label, "score": score} for label, score in zip(labels, scores.tolist(), strict=True)]


def read_text(row):
    """The request's text, or None if it has none."""
    body = row.get("body") or row.get("data") or row.get("text")
    try:
        if isinstance(body, bytes | bytearray):
            body = body.decode("utf-8-sig")
            if body.lstrip().startswith("{"):  # JSON that was not labelled as such
                body = json.loads(body)
    except (ValueError, RecursionError):
        return None
    text = body.get("text") if isinstance(body, dict) else body
    # JSON can hold half a surrogate pair, which the tokenizer rejects.
    return text.encode(errors="replace").decode().strip() if isinstance(text, str) else None


def refuse(context, index):
    context.set_response_status(400, "Bad Request", index)
    return {"code": 400, "message": USAGE}
