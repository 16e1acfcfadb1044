"""OpenAI's routes, as the front names them to a worker."""

# No HTTP or gRPC client can send a header of this name.
ROUTE_HEADER = b":route"

# Each route's path, by the name of the handler's method that serves it.
METHODS = {
    "v1_audio_transcriptions": "/v1/audio/transcriptions",
    "v1_chat_completions": "/v1/chat/completions",
    "v1_completions": "/v1/completions",
    "v1_embeddings": "/v1/embeddings",
    "v1_rerank": "/v1/rerank",
}
