"""Our readers of a vocabulary and of word lists, against the libraries that they stand in for."""

import random

import pytest
import wordfreq
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from memetag.models.encoders.tokens import in_windows
from memetag.models.encoders.vocabulary import load_tokenizer
from memetag.models.runtime.device import Runtime
from memetag.models.settings import RuntimeSettings
from memetag.models.word_lists import bands

LETTERS = "▁abé中😀"


def unigram_tokenizer(rng, **options):
    """Its scores often tie, and some of its letters occur only in longer pieces."""
    pieces = sorted({"".join(rng.choices(LETTERS, k=rng.randint(1, 4))) for _ in range(30)})
    vocabulary = [(special, 0.0) for special in ("<s>", "</s>", "<unk>")]
    vocabulary += [(piece, -float(rng.randint(1, 4))) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(vocabulary, 2, **options))
    tokenizer.add_special_tokens(["<s>", "</s>", "<unk>"])
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 0))
    return tokenizer


def loaded(tokenizer, folder):
    tokenizer.save(str(file := folder / "tokenizer.json"))
    runtime = Runtime.choose(RuntimeSettings(device="cpu", cache_dir=folder))
    return load_tokenizer(file, "sha256", runtime)


@pytest.mark.parametrize("seed", range(5))
def test_a_unigram_gives_the_windows_that_its_tokenizer_gives(seed, tmp_path):
    rng = random.Random(seed)
    whole = unigram_tokenizer(rng)
    rest, unigram = loaded(whole, tmp_path)
    in_windows(whole, 12), in_windows(rest, 12)
    for length in range(100):
        text = "".join(rng.choices([*LETTERS * 3, *"  zﬁ", "<s>", "<unk>"], k=length))
        ours, theirs = (
            [(window.ids, window.offsets) for window in [first, *first.overflowing]]
            for first in (unigram.encode(rest, text), whole.encode(text))
        )
        assert ours == theirs, text


def test_a_tokenizer_with_other_steps_stays_whole(tmp_path):
    whole = unigram_tokenizer(random.Random(0), byte_fallback=True)
    same, unigram = loaded(whole, tmp_path)
    assert unigram is None
    assert same.to_str() == whole.to_str()


def test_the_word_lists_are_wordfreqs():
    assert bands("nl", 500) == wordfreq.get_frequency_list("nl", "small")[:500]
