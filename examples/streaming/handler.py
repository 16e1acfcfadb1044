from collections.abc import Iterator

import torch
from pydantic import Field
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker

MODEL = "distilbert/distilgpt2"


class Writer:
    """Continues a prompt with DistilGPT-2, and streams the text a token at a time."""

    def load(self, context):
        gpu = context.system_properties["gpu_id"]
        self.device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).to(self.device).eval()

    @torch.inference_mode()
    def predict(self, prompt: str = Field(min_length=1), max_new_tokens: int = Field(50, gt=0)) -> Iterator[str]:
        unread, longest = self.tokenizer.encode(prompt), self.model.config.max_position_embeddings
        if len(unread) + max_new_tokens > longest:
            raise stoker.Reject(f"The prompt and max_new_tokens come to more than {longest} tokens.")
        cache, written, sent = None, [], 0
        while len(written) < max_new_tokens and self.tokenizer.eos_token_id not in written[-1:]:
            output = self.model(torch.tensor([unread], device=self.device), past_key_values=cache, logits_to_keep=1)
            cache, unread = output.past_key_values, [int(output.logits[0, -1].argmax())]
            written += unread
            # A character can span tokens, so half of one is held back.
            text = self.tokenizer.decode(written, skip_special_tokens=True).rstrip("\ufffd")
            yield text[sent:]  # if the client has left, the generator is closed here
            sent = len(text)
