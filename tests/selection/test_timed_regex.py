"""Expressions mean what they mean to ``re``, and only those that keep backtracking run out of time."""

import itertools
import re
from types import SimpleNamespace

import pytest
import regex

from deepspeed_ext import SelectionError
from deepspeed_ext.selection import timed_regex
from deepspeed_ext.selection.timed_regex import MAX_SECONDS, matching_names

NAMES = ["a", "aa", "ab", "aA", "b", "1", "d]", "a{e}", "a{e<=1}", "a{1,2}", "a b", "a\nb", "e\u0301", "x²", "İ", "aa1"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "expression",
    [
        "[[:digit:]]+",
        "a{e}",
        "a{e<=1}",
        "(?x) a {1, 2} # [ is not a set here",
        r"(?x)(a)\1 1+",
        "a(?#[)+$",
        r"\w+$",
        r".\b.+",
        r"(?a:\W)+(?u:\B)?",
        "(?i)i+",
        r"(?i)(?P<first>a)(?P=first)+",
        "(?i)a(?-i:A)+",
        "(?m)a+$",
        "(?s)a.+b",
        "(a)?(?(1)b|1)",
        r"\141\x61?\N{DIGIT ONE}",
        "[^a]|[^b]",
        "a{4000000000}|b",
        "(a?){9999}b",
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
    """Replaces the clock, which is read before and after each name."""
    ticks = itertools.count(step=seconds)
    monkeypatch.setattr(timed_regex, "time", SimpleNamespace(thread_time=ticks.__next__))


def test_an_ordinary_expression_never_runs_out_of_time_on_a_huge_model(monkeypatch):
    names = [f"model.experts.{number}.weight" for number in range(50_000)]
    spend_on_each_name(monkeypatch, 10 * MAX_SECONDS / len(names))
    assert matching_names(".+experts.+", names) == names


def test_the_limit_covers_all_names_together(monkeypatch):
    spend_on_each_name(monkeypatch, MAX_SECONDS / 10)
    with pytest.raises(SelectionError, match="ran out of time on 'name11'"):
        matching_names(".+", [f"name{number}" for number in range(1_000)])


def test_time_that_quick_names_leave_is_not_saved_up_for_a_slow_one(monkeypatch):
    limits = []
    pattern = SimpleNamespace(match=lambda name, timeout: limits.append(timeout))
    monkeypatch.setattr(regex, "compile", lambda *_, **__: pattern)
    matching_names(".+", list(map(str, range(10_000))))
    assert max(limits) == MAX_SECONDS


def test_a_time_out_that_other_threads_caused_does_not_count(monkeypatch):
    errors = [TimeoutError()]

    def match(name, timeout):
        if errors:
            raise errors.pop()
        return True

    monkeypatch.setattr(regex, "compile", lambda *_, **__: SimpleNamespace(match=match))
    assert matching_names(".+", NAMES) == NAMES and not errors
