"""The mutations still fit the tree. Running them takes minutes, and is left to ``python -m tests.mutations``."""

import pytest

from tests.mutations import MUTATIONS, Mutation, MutationError, failing_test, mutated_source


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_mutation_applies(name):
    mutation = MUTATIONS[name]
    source = mutated_source(mutation)
    assert source != mutation.source_path.read_text()
    # Broken syntax would fail every test, and so prove nothing.
    compile(source, mutation.file, "exec")


@pytest.mark.parametrize(
    ("mutation", "message"),
    [
        (Mutation("gone.py", "a", "b", "test_mutations.py"), "deepspeed_ext/gone.py does not exist"),
        (Mutation("__init__.py", "a", "b", "test_gone.py"), "tests/test_gone.py does not exist"),
        (Mutation("__init__.py", "no such text", "b", "test_mutations.py"), "occurs 0 times"),
        (Mutation("__init__.py", "import", "b", "test_mutations.py"), r"occurs [1-9]\d* times"),
    ],
    ids=["source gone", "tests gone", "text gone", "text ambiguous"],
)
def test_a_stale_mutation_is_an_error(mutation, message):
    with pytest.raises(MutationError, match=message):
        failing_test(mutation)
