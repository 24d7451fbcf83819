"""The marker `long_except`, which makes all but some cases of a parametrized test `long`."""

from fnmatch import fnmatchcase

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    cases = yield
    if isinstance(cases, list) and cases and (marker := cases[0].get_closest_marker("long_except")):
        _mark_others(cases, marker.args)
    return cases


def _mark_others(cases, patterns):
    short = set()
    for pattern in patterns:
        matching = [case for case in cases if fnmatchcase(case.callspec.id, pattern)]
        if not matching:
            pytest.fail(f"{cases[0].originalname} has no case {pattern!r}. Correct its `long_except`.", pytrace=False)
        short.update(matching)
    for case in cases:
        if case not in short:
            case.add_marker(pytest.mark.long)
