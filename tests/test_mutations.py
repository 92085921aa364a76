"""The mutations still fit the tree. Running them takes minutes, and is left to ``python -m tests.mutations``."""

import pytest

from tests.mutations import MUTATIONS, PARITY, ROOT, Mutation, MutationError, failing_test, find, mutated_source


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_mutation_applies(name):
    path, source = mutated_source(MUTATIONS[name])
    assert source != (ROOT / path).read_text()
    # Broken syntax would fail every test, and so prove nothing.
    compile(source, path, "exec")


def test_layout_and_comments_do_not_matter():
    mutation = MUTATIONS["a late gradient is not reduced"]
    assert find(mutation._replace(right=mutation.right.replace("(", "(  # a comment\n"))) == find(mutation)


@pytest.mark.parametrize(
    ("mutation", "message"),
    [
        (Mutation("self", "b", "test_gone.py"), "tests/test_gone.py does not exist"),
        (Mutation("self", "b", PARITY, "no_such_function"), "occurs 0 times in no_such_function"),
        (Mutation("no_such_call(...)", "b", PARITY), "occurs 0 times in the package"),
        (Mutation("return True", "b", PARITY), r"occurs [1-9]\d* times"),
    ],
    ids=["tests gone", "function gone", "code gone", "code ambiguous"],
)
def test_a_stale_mutation_is_an_error(mutation, message):
    with pytest.raises(MutationError, match=message):
        failing_test(mutation)
