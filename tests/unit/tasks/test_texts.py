import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import Reject
from stoker.tasks.texts import beginning, fitted, in_passes, passes


@given(st.lists(st.integers(1, 600), max_size=100), st.sampled_from(["cpu", "cuda:0"]), st.booleans())
def test_every_text_gets_its_own_result_however_the_passes_fall(lengths, device, may_pad):
    items = list(range(len(lengths)))
    assert in_passes(items, passes(lengths, device, may_pad), lambda some: [-n for n in some]) == [-n for n in items]


@given(st.lists(st.integers(1, 600), max_size=100))
def test_a_cpu_computes_little_padding(lengths):
    padded = sum(len(group) * max(lengths[index] for index in group) for group in passes(lengths, "cpu"))
    assert padded <= 1.1 * sum(lengths)


def test_texts_of_like_length_share_a_pass_unless_padding_would_change_them():
    assert passes([20, 200, 21, 20], "cpu") == [[0, 3, 2], [1]]
    assert passes([20, 200, 21, 20], "cpu", may_pad=False) == [[0], [3], [2], [1]]


def test_a_text_is_cut_only_when_that_is_asked_for():
    assert fitted([8, 3], 8, truncate=False) == fitted([9, 3], 8, truncate=True) == [8, 3]
    with pytest.raises(Reject, match="Text 1 has 9 tokens, and the model reads at most 8"):
        fitted([3, 9], 8, truncate=False)


def test_a_tokenizer_is_given_no_more_of_a_long_text_than_is_needed():
    sizes = []

    def tokenizer(text, verbose):
        sizes.append(len(text))
        return {"input_ids": text.split()}

    book, sparse = "word " * 1_000_000, "word" + " " * 100_000 + "end"
    assert len(beginning(book, 256, tokenizer).split()) > 256 and sum(sizes) < 10_000
    assert beginning(sparse, 256, tokenizer) == sparse
