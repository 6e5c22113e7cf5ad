"""The scope that records and undoes patches."""

import pytest

from gradcheck_cli._engine.compat.patching import Patches
from gradcheck_cli._engine.compat.versions import Unsupported


class Base:
    @classmethod
    def name(cls):
        return cls.__name__


class Derived(Base):
    pass


def test_patches_are_undone_in_reverse_and_as_they_were_stored():
    with pytest.raises(KeyError), Patches() as patches:
        patches.replace(Base, "name", lambda: "first")
        patches.wrap(Base, "name", lambda inner: lambda: f"{inner()}, second")
        patches.wrap(Derived, "name", lambda inner: lambda: f"{inner()}, third")
        assert Derived.name() == "first, second, third"
        raise KeyError
    assert (Base.name(), Derived.name(), "name" in vars(Derived)) == ("Base", "Derived", False)


def test_entries_are_put_back_or_removed():
    mapping = {"kept": 1}
    with Patches() as patches:
        patches.set_item(mapping, "kept", 2)
        patches.set_item(mapping, "added", 3)
        assert mapping == {"kept": 2, "added": 3}
    assert mapping == {"kept": 1}


def test_a_name_that_is_gone_is_refused_and_not_added():
    with pytest.raises(Unsupported, match=r"Base\.gone no longer exists"), Patches() as patches:
        patches.replace(Base, "name", None)
        patches.replace(Base, "gone", None)
    assert Base.name() == "Base" and not hasattr(Base, "gone")
