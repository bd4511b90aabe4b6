import ast

import pytest

from nbmem.tracking.mentions import Mentions


@pytest.mark.parametrize(
    ("code", "read", "fresh"),
    [
        ("a = f(b)", "b f", "a"),
        ("a = a + 1; b += 1", "a b", ""),
        ("del a; a = 1; print(a)", "a print", "a"),
        ("print('model')  # model", "print", ""),
        ("[a for a in b]", "b", ""),
        ("[a for a in a]", "a", ""),
        ("f = lambda a, b=c: a + d", "c d", "f"),
        ("def f(a=b):\n    return model", "b", ""),
        ("class C(B):\n    model = None", "B", ""),
        ("get_ipython().run_line_magic('prun', 'f(a)')", "a f get_ipython", ""),
        ("get_ipython().run_line_magic('memwhy', 'a')", "get_ipython", ""),
    ],
)
def test_what_counts_as_using_a_name(code, read, fresh):
    mentions = Mentions()
    mentions.note(ast.parse(code))
    assert sorted(mentions.first_read) == read.split()
    assert sorted(filter(mentions.is_fresh, mentions.first_write)) == fresh.split()
