import itertools
import uuid

from stoker.adapters.request_ids import request_ids


def test_ids_are_distinct_random_uuids():
    ids = list(itertools.islice(request_ids(), 1000))
    assert len(set(ids)) == len(ids)
    assert all(str(uuid.UUID(id)) == id and uuid.UUID(id).version == 4 for id in ids)
