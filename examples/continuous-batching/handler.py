"""Streams text from a language model, a token at a time, with continuous batching.

Stoker calls `handle` again and again with every live request. Each call makes one token for each of them.
"""

import json

import torch
from generation import Generation
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from ts.utils.util import PredictionException


class StreamingHandler:
    def initialize(self, context):
        name = context.model_yaml_config["handler"]["model"]
        gpu = context.system_properties.get("gpu_id")
        self.device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name).to(self.device).eval()
        self.live = {}

    @torch.inference_mode()
    def handle(self, batch, context):
        ids = [context.get_request_id(index) for index in range(len(batch))]
        # A request whose client has left is simply not in the batch any more, and its cache goes here.
        self.live = {id: self.live[id] for id in ids if id in self.live}
        if self.live:
            self.advance(list(self.live.values()))
        replies = []
        for index, (id, row) in enumerate(zip(ids, batch, strict=True)):
            if context.is_cancelled(index):  # it left during this call, so spare the others the wait for its prompt
                self.live.pop(id, None)
                replies.append("")
            else:
                replies.append(self.reply(id, row))
        context.stopping_criteria = [lambda _, id=id: id not in self.live for id in ids]
        return replies

    def reply(self, id, row):
        if id not in self.live:
            try:
                self.live[id] = self.begin(row)
            except PredictionException as refusal:
                return refusal  # returned, not raised, so that it fails only this request
        generation = self.live[id]
        text = self.tokenizer.decode(generation.tokens[generation.prompt_length :], skip_special_tokens=True)
        if generation.finished:
            del self.live[id]
        else:
            text = text.rstrip("\ufffd")  # a character can span tokens
        piece, generation.sent = text[generation.sent :], len(text)
        return piece

    def begin(self, row):
        prompt, count = read_request(row)
        tokens = self.tokenizer.encode(prompt)
        longest = self.model.config.max_position_embeddings
        if len(tokens) + count > longest:
            raise PredictionException(f"The prompt and max_new_tokens come to more than {longest} tokens.", 400)
        generation = Generation(tokens, len(tokens), len(tokens) + count)
        output = self.model(torch.tensor([tokens], device=self.device), use_cache=True, logits_to_keep=1)
        self.record([generation], output)
        return generation

    def advance(self, generations):
        """One forward pass for all. Caches are padded on the left to one length, and the padding is masked."""
        lengths = torch.tensor([len(each.tokens) - 1 for each in generations], device=self.device)
        longest = int(lengths.max())
        cache = DynamicCache()
        for layer, pairs in enumerate(zip(*(each.cache for each in generations), strict=True)):
            keys, values = (
                torch.cat([pad(tensor, (0, 0, longest - tensor.shape[2], 0)) for tensor in tensors])
                for tensors in zip(*pairs, strict=True)
            )
            cache.update(keys, values, layer)
        output = self.model(
            torch.tensor([each.tokens[-1:] for each in generations], device=self.device),
            attention_mask=(torch.arange(longest + 1, device=self.device) >= longest - lengths[:, None]).long(),
            position_ids=lengths[:, None],
            past_key_values=cache,
            use_cache=True,
        )
        self.record(generations, output)

    def record(self, generations, output):
        for row, generation in enumerate(generations):
            own = (slice(row, row + 1), slice(None), slice(-len(generation.tokens), None))
            generation.cache = [(layer.keys[own], layer.values[own]) for layer in output.past_key_values.layers]
            token = int(output.logits[row, -1].argmax())
            generation.tokens.append(token)
            is_full = len(generation.tokens) >= generation.most_tokens
            generation.finished = is_full or token == self.tokenizer.eos_token_id


def read_request(row):
    body = row.get("body") or row.get("data")
    try:
        request = body if isinstance(body, dict) else json.loads(body)
        prompt, count = request["prompt"], request.get("max_new_tokens", 50)
    except (ValueError, TypeError, KeyError):
        prompt = count = None
    if not (isinstance(prompt, str) and prompt and isinstance(count, int) and count > 0):
        raise PredictionException('Send JSON such as {"prompt": "Once upon a time", "max_new_tokens": 50}.', 400)
    return prompt.encode(errors="replace").decode(), count
