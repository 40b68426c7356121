"""Every public name documents its parameters and return value, and its doctests pass."""

import doctest
import inspect
import re

import pytest

from tests.public import get_public_members, get_public_objects

OBJECTS = {name: getattr(value, "py_func", value) for name, value in get_public_objects().items()}
parametrize_names = pytest.mark.parametrize("name", OBJECTS)


def find_undocumented(value):
    text = inspect.getdoc(value)
    if not text:
        return ["a docstring"]
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return []
    signature = inspect.signature(value)
    labels = " ".join(re.findall(r"^[*\w, ]+(?= :|$)", text, re.MULTILINE))
    missing = [
        name
        for name in signature.parameters
        if name != "self" and not name.startswith("_") and not re.search(rf"\b{name}\b", labels)
    ]
    has_result = not inspect.isclass(value) and signature.return_annotation not in (None, "None")
    if has_result and not re.search(r"^(Returns|Yields)\n-+$", text, re.MULTILINE):
        missing.append("its result")
    return missing


@parametrize_names
def test_docstring_documents_parameters_and_result(name):
    documented = {name: OBJECTS[name], **get_public_members(OBJECTS[name])}
    assert not {key: missing for key, value in documented.items() if (missing := find_undocumented(value))}


@parametrize_names
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ">>>" in (OBJECTS[name].__doc__ or ""), "it has no example"
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for key, value in {name: OBJECTS[name], **get_public_members(OBJECTS[name])}.items():
        runner.run(doctest.DocTestParser().get_doctest(value.__doc__ or "", {}, key, None, None))
    assert not runner.failures
