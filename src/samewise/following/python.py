"""Notices a change to anything in Python that a model can reach."""

from __future__ import annotations

import itertools
import operator
from typing import Any, NamedTuple

from samewise.capture import private
from samewise.capture.holders import Attributes, Contents, Globals, Holder, Items, Place
from samewise.capture.survey import Survey
from samewise.following.layouts import Row, rows_of, version_word
from samewise.following.words import ADDRESS, ALL_BITS, EXPECTED, Words, read


class Change(NamedTuple):
    place: Place
    value: Any


class _Dicts:
    """Compares many dicts at once, where they have no versions."""

    def __init__(self, entries: list[tuple[Holder, Contents]]) -> None:
        self._owners = [holder.owner for holder, _ in entries]
        self._lengths = [len(contents) for _, contents in entries]
        self._filled = [holder.owner for holder, contents in entries if contents]
        self._keys = [key for _, contents in entries for key in contents]
        self._values = [value for _, contents in entries for value in contents.values()]

    def are_the_same(self) -> bool:
        values = itertools.chain.from_iterable(map(_values_of, self._filled))
        return (
            list(map(len, self._owners)) == self._lengths
            and all(map(operator.is_, values, self._values))
            and all(map(operator.is_, itertools.chain.from_iterable(self._filled), self._keys))
        )


_values_of = operator.methodcaller("values")


class _Tables(NamedTuple):
    """`owners` has the entry of each row, and the first `versions` rows are those of dicts. The rest have no rows."""

    words: Words
    owners: list[tuple[Holder, Contents]]
    versions: int
    dicts: _Dicts | None
    others: list[tuple[Holder, Contents]]


class PythonWatch:
    """Holds the holders of surveys, with what they held. Only `holds` may be called without a lock."""

    def __init__(self, survey: Survey) -> None:
        self._entries: dict[tuple[int, type], tuple[Holder, Contents]] = {}
        self.add(survey)

    def add(self, survey: Survey) -> None:
        """The survey must be of the state that is being watched, and may reach further."""
        unwatched = {id(each) for module in survey.modules for each in private.bookkeeping_of(module)}
        for identity, (holder, contents) in survey.holders.items():
            if id(holder.owner) not in unwatched and (contents or isinstance(holder, Items) or not holder.skipped):
                earlier, held = self._entries.setdefault(identity, (holder, contents))
                if isinstance(holder, Globals) and isinstance(earlier, Globals) and holder is not earlier:
                    holder.names.update(earlier.names)
                    self._entries[identity] = holder, contents | held
        self._tables = self._tabulate()

    def holds(self) -> bool:
        """If not, `changes` has the last word."""
        words, owners, versions, dicts, others = self._tables
        row = words.first_change()
        while row is not None:
            if row >= versions:
                return False
            # A dict has been written, perhaps at a key that does not matter.
            holder, contents = owners[row]
            version = read(int(words.rows[row, ADDRESS]))
            if holder.changes(contents, holder.read()):
                return False
            words.rows[row, EXPECTED] = version
            row = words.first_change(row + 1)
        for holder, contents in others:
            if holder.changes(contents, holder.read()):
                return False
        return dicts is None or dicts.are_the_same()

    def changes(self) -> list[Change]:
        """If there are none, `holds` is true again: an object may have given way to an equal one."""
        now = {identity: (holder, holder.read()) for identity, (holder, _) in self._entries.items()}
        changes = [
            Change(Place(holder, key), value)
            for (holder, before), (_, after) in zip(self._entries.values(), now.values(), strict=True)
            for key, value in holder.changes(before, after).items()
        ]
        if not changes and not self.holds():
            self._entries = now
            self._tables = self._tabulate()
        return changes

    def _tabulate(self) -> _Tables:
        versioned: list[tuple[Row, tuple[Holder, Contents]]] = []
        exact: list[tuple[Row, tuple[Holder, Contents]]] = []
        dicts, others = [], []
        for entry in self._entries.values():
            holder, contents = entry
            if (address := version_word(holder)) is not None:
                # No dict has this version, so the first call compares each one.
                versioned.append(((address, ALL_BITS, ALL_BITS), entry))
            elif (rows := rows_of(holder, contents)) is not None:
                exact += [(row, entry) for row in rows]
            elif type(holder) in (Items, Attributes) and not holder.skipped and _is_builtin(holder.owner):
                dicts.append(entry)
            else:
                others.append(entry)
        every = versioned + exact
        words, owners = Words([row for row, _ in every]), [entry for _, entry in every]
        return _Tables(words, owners, len(versioned), _Dicts(dicts) if dicts else None, others)


def _is_builtin(owner: object) -> bool:
    return type(owner).__module__ in ("builtins", "collections")
