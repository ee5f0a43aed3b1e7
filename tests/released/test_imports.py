"""Every name that release c282824's notebooks and docs import, by the path that they use."""

from importlib import import_module
from pathlib import Path

from archlab import moved


def test_the_released_imports_work():
    names = {}
    exec(Path(__file__).with_name("imports.txt").read_text(), names)
    assert names["FavorKernel"] is import_module("archlab.ideas.favor.kernel").FavorKernel


def test_the_table_of_moved_names_maps_both_ways():
    for old, new in moved.MODULES.items():
        assert import_module(f"archlab.{old}") and moved.first_module(f"archlab.{new}") == f"archlab.{old}"
    for old in moved.NAMES:
        module, name = old.split(":")
        found = getattr(import_module(f"archlab.{module}"), name)
        assert moved.first_name(found.__module__, found.__qualname__) == (f"archlab.{module}", name)
