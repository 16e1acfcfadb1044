"""How the front tells a worker that a request came by one of KServe's protocols."""

# No HTTP or gRPC client can send one of this name.
PROTOCOL_HEADER = b":protocol"
KSERVE_V1 = PROTOCOL_HEADER, b"kserve"
KSERVE_V2 = PROTOCOL_HEADER, b"kservev2"
