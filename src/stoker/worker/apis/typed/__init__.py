"""Typed handlers: a `predict` or `predict_batch` whose annotations say what a request and a reply hold.

`entry` tells one from a TorchServe handler, and `values` has the names that a handler imports. Those two need nothing
installed. The rest imports pydantic, and is imported only once a handler is known to be typed:

    signature   what the annotations say, as validators and schemas
    media       arrays, pictures and files, which pydantic does not know
    reading     a request's inputs to the handler's arguments
    finite      the NaN and infinity among them
    writing     a result to a reply's body
    kserve      the same two steps for KServe's protocols
    openai      OpenAI's routes, which have methods of their own
    invocation  one batch, from its validation to its last reply
    api         the handler itself
"""
