import os
import time

kept = []


def handle(batch, context):
    action = batch and batch[0]["body"]
    if action == "raise":
        raise ValueError("outer") from KeyError("inner")
    if action == "abort":
        print("about to abort", flush=True)
        os.abort()
    if action == "hang":
        time.sleep(600)
    if action == "leak":
        kept.append(bytearray(b"x") * 20_000_000)
    return batch and ["done"]
