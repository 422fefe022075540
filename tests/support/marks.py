"""Leaves the long tail of a test's parameters to `make test-full`."""

import pytest


def slow_except(values, *quick):
    assert all(each in values for each in quick)
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in values]
