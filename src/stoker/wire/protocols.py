"""What the front tells a typed handler's worker about a request's URL. No client can send headers of these names."""

# The names in the query, without their values, as the client wrote them.
QUERY_HEADER = b":query"
# For a request that came by one of KServe's protocols.
PROTOCOL_HEADER = b":protocol"
KSERVE_V1 = PROTOCOL_HEADER, b"kserve"
KSERVE_V2 = PROTOCOL_HEADER, b"kservev2"
