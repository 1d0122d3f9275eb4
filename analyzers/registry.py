"""Finds the case in each module of `cases/`, in the order of the alphabet, and reads the cases' thresholds."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from stallwatch.analyzers import cases
from stallwatch.analyzers.case import Case, Limits
from stallwatch.config import Config, ConfigError, read_section
from stallwatch.text import unknown_name

_ALL: list[Case[Any]] = [import_module(f"{cases.__name__}.{one.name}").CASE for one in iter_modules(cases.__path__)]
CASES = {case.id: case for case in _ALL}


def read_limits(config: Config) -> dict[str, Limits]:
    """Returns each case's thresholds under this config. Raises `ConfigError` if it names an unknown case."""
    for name in config.cases:
        if name not in CASES:
            raise ConfigError(f"cases.{name}: {unknown_name('case', name, CASES)}")
    for name in config.tracker.drain_cases:
        if name not in CASES:
            raise ConfigError(f"tracker.drain_cases: {unknown_name('case', name, CASES)}")
    return {
        name: read_section(case.limits, config.cases.get(name, {}), f"cases.{name}") for name, case in CASES.items()
    }
