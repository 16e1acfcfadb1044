from hypothesis import given
from hypothesis import strategies as st

from stoker.worker.apis.typed.openai.stops import StopFilter


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_whole_stop_sequence_however_it_is_cut(pieces, stops):
    text = "".join(pieces)
    starts = (
        text[:end].removesuffix(stop)
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    )
    stop_filter, given_out = StopFilter(stops), ""
    for piece in pieces:
        if not stop_filter.has_stopped:
            given_out += stop_filter.feed(piece)
    assert given_out + stop_filter.held == next(starts, text)


def test_only_what_may_begin_a_stop_sequence_is_held_back():
    stop_filter = StopFilter(["END"])
    assert [stop_filter.feed(piece) for piece in ("an E", "N", "TRY E", "ND of it")] == ["an ", "", "ENTRY ", ""]
    assert stop_filter.has_stopped
