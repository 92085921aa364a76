"""Expressions mean what they mean to ``re``, and only those that keep backtracking run out of time."""

import itertools
import re
from types import SimpleNamespace

import pytest
import regex

from deepspeed_ext import SelectionError
from deepspeed_ext.selection import timed_regex
from deepspeed_ext.selection.timed_regex import MAX_SECONDS, matching_names

NAMES = ["a", "aa", "ab", "aA", "b", "1", "d]", "a{e}", "a{e<=1}", "a{1,2}", "a b", "a\nb", "aa1"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "expression",
    [
        "[[:digit:]]+",
        "a{e}",
        "a{e<=1}",
        r"\w+$",
        r".\b.+",
        r"(?i)(?P<first>a)(?P=first)+",
        "(?i)a(?-i:A)+",
        "(?m)a+$",
        "(?s)a.+b",
        "(a)?(?(1)b|1)",
        r"\141\x61?\N{DIGIT ONE}",
        "[^a]|[^b]",
        "a{1,4000000000}$",
        "a{,}b",
    ],
)
def test_matches_what_re_matches(expression):
    expected = [name for name in NAMES if re.match(expression, name)]
    assert expected and matching_names(expression, NAMES) == expected


@pytest.mark.parametrize("expression", [r"\p{L}+", "(?<name>a)", "(?|a|b)", "(?<=a+)b", "(?V1)a", r"a+\K", "a(?R)?"])
def test_syntax_that_only_regex_knows_is_refused(expression):
    regex.compile(expression)
    with pytest.raises(SelectionError, match="not a valid regular expression"):
        matching_names(expression, NAMES)


def spend_on_each_name(monkeypatch, seconds):
    ticks = itertools.count(step=seconds)
    monkeypatch.setattr(timed_regex, "time", SimpleNamespace(process_time=ticks.__next__))


def test_an_ordinary_expression_never_runs_out_of_time_on_a_huge_model(monkeypatch):
    names = [f"model.experts.{number}.weight" for number in range(50_000)]
    spend_on_each_name(monkeypatch, 10 * MAX_SECONDS / len(names))
    assert matching_names(".+experts.+", names) == names


def test_the_limit_covers_all_names_together(monkeypatch):
    spend_on_each_name(monkeypatch, MAX_SECONDS / 10)
    with pytest.raises(SelectionError, match="ran out of time on 'name10'"):
        matching_names(".+", [f"name{number}" for number in range(1_000)])
