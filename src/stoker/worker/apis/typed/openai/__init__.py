"""OpenAI's routes, for a typed handler that has methods named after them.

The front reads only a request's `model`. Everything else is done here:

    request     one request's fields, and its reply
    methods     matches the fields with the parameters of the handler's method
    routes      hands each request of a batch to its route's module: completions, embeddings, rerank or transcriptions
"""
