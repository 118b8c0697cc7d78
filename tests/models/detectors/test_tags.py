import numpy as np

from memetag.models.detectors.tags import TagRule, shown
from memetag.trainer.fit.tags import tag_rules


def candidates(*tags, unsaid=0.5, nearness=0.6):
    rules = (TagRule(unsaid=unsaid, said=0.2, synonyms=n) for n in range(len(tags)))
    return [(tag, rule, nearness) for tag, rule in zip(tags, rules, strict=True)]


def test_there_are_at_most_five_and_each_is_about_a_new_thing():
    tags = ["politics", "politician", "face mask", "masks", "dog", "dogs", "sea", "bus", "tea"]
    assert shown(candidates(*tags), "") == ("politics", "face mask", "dog", "sea", "bus")
    same = TagRule(unsaid=0, said=0, synonyms=7)
    assert shown([("sea", same, 1), ("ocean", same, 1)], "") == ("sea",)


def test_a_tag_must_be_near_and_less_so_if_the_words_say_it():
    assert shown(candidates("dog", "cat", nearness=0.3), "A DOG!") == ("dog",)
    assert shown(candidates("dog", nearness=0.1), "a dog") == ()


def test_a_name_needs_all_of_its_words():
    name = candidates("sam jones", unsaid=None, nearness=1)
    texts = ["SAM\nJONES's hat", "sam jonestown", "jones and sam", ""]
    assert [shown(name, text) for text in texts] == [("sam jones",), (), (), ()]


def test_only_a_plain_keyword_is_ever_guessed_and_only_if_the_guesses_are_good():
    tags = ["dog", "sam jones", "muslim", "cat"]
    has = np.arange(100) < 10
    keywords = [tags if each else [] for each in has]
    texts = ["sam jones" if n < 5 else "" for n in range(100)]
    nearness = np.float32([has, has, has, ~has]).T  # it is wrong about cats
    rules = tag_rules(tags, np.eye(4, dtype=np.float32), nearness, keywords, texts)
    assert [(rule.unsaid, rule.said) for rule in rules] == [
        (1, 1),
        (None, 1),
        (None, None),
        (None, None),
    ]
