"""The fast path for SigLIP's tokenizer gives the same ids as transformers."""

import io

import pytest
import sentencepiece
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from crossray.model.tokenization import pad_token_ids, tokenize_texts
from crossray.preprocessing.text import normalize_text
from helpers import synthetic_data, tiny_models

EDGE_CASE_FRAGMENTS = ["</s>", "<unk>", "<pad>", "▁", " ", ".", "'", "雪", "ﬁ", "＜", "\u200b", "\0"]
FRAGMENTS = st.sampled_from([*tiny_models.VOCABULARY, *EDGE_CASE_FRAGMENTS]) | st.text(max_size=4)
NORMALIZED_TEXTS = st.lists(FRAGMENTS, max_size=20).map("".join).map(normalize_text)


@pytest.fixture(scope="module")
def siglip_tokenizer(tmp_path_factory):
    """A `SiglipTokenizer` whose SentencePiece model is trained on the synthetic captions."""
    captions = (caption.lower() for row in synthetic_data.generate_bar_rows(1) for caption in row["captions"])
    special_ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=captions, model_writer=model_buffer, vocab_size=30, minloglevel=2, **special_ids
    )
    model_file = tmp_path_factory.mktemp("sentencepiece") / "spiece.model"
    model_file.write_bytes(model_buffer.getvalue())
    return transformers.SiglipTokenizer(str(model_file))


@pytest.mark.filterwarnings("ignore:This sequence already has")
@settings(max_examples=300)
@given(st.lists(NORMALIZED_TEXTS, min_size=1, max_size=4), st.integers(2, 12))
@example(["", "...", "a red bar </s>", "red ▁ bar"], 12)
def test_siglip_token_ids_match_transformers(siglip_tokenizer, texts, max_tokens):
    expected = siglip_tokenizer(
        texts, padding="max_length", max_length=max_tokens, truncation=True, return_attention_mask=True
    )
    rows = tokenize_texts(siglip_tokenizer, texts, max_tokens)
    token_ids, lengths = pad_token_ids(rows, siglip_tokenizer.pad_token_id, max_tokens)
    assert token_ids.tolist() == expected["input_ids"]
    assert lengths.tolist() == list(map(sum, expected["attention_mask"]))
