from stoker.check.captured import CapturedRequest
from stoker.check.sides import _over_http
from stoker.domain.capture import CapturedCall
from stoker.wire.protocols import FILES_HEADER, QUERY_HEADER


def test_a_capture_is_sent_on_with_its_file_names_and_none_of_the_fronts_own_headers():
    headers = [(b"X-User", b"ann"), (QUERY_HEADER, b"trace"), (FILES_HEADER, b'{"data": "rows.csv"}')]
    sent, body = _over_http(CapturedRequest("", CapturedCall("", headers, [("data", "text/csv", b"1")])), [])
    assert [name for name, _ in sent] == [b"X-User", b"Content-Type"] and b'filename="rows.csv"' in body
