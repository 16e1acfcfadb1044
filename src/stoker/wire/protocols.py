"""What the front tells a typed handler's worker about a request, in headers whose names no client can send."""

# Each of these names starts with it. No handler is shown such a header, and none is sent on over HTTP.
INTERNAL = b":"

# The names in the query, without their values, as the client wrote them.
QUERY_HEADER = b":query"
# The names of a form's files, by field, as a JSON object.
FILES_HEADER = b":files"
# For a request that came by one of KServe's protocols.
PROTOCOL_HEADER = b":protocol"
KSERVE_V1 = PROTOCOL_HEADER, b"kserve"
KSERVE_V2 = PROTOCOL_HEADER, b"kservev2"
