"""How nano's word tokenizer splits and normalizes user text."""

from omnimask.loading import NANO_DIRECTORY
from omnimask.records import Record, Turn
from omnimask.tokenizers.text import WordTokenizer
from omnimask.training.nano.adaptation import find_new_words, write_extended_vocabulary


def test_word_with_apostrophe_is_one_new_word(tmp_path):
    turns = [Turn("user", ["What's this?"]), Turn("assistant", ["It\N{RIGHT SINGLE QUOTATION MARK}s 'red', isn't it?"])]
    assert find_new_words([Record(tmp_path, 1, turns)], WordTokenizer.load(NANO_DIRECTORY)) == ["isnt", "its"]


def test_word_keeps_its_combining_marks(tmp_path):
    turns = [Turn("user", ["red \N{HEAVY BLACK HEART}\N{VARIATION SELECTOR-16}"]), Turn("assistant", ["नमस्ते!"])]
    words = find_new_words([Record(tmp_path, 1, turns)], WordTokenizer.load(NANO_DIRECTORY))
    assert words == ["नमस्ते"]
    write_extended_vocabulary(NANO_DIRECTORY, words, tmp_path)
    tokenizer = WordTokenizer.load(tmp_path)
    assert tokenizer.decode(tokenizer.encode(tokenizer.normalize_text("नमस्ते, Red!"))) == "नमस्ते red"
