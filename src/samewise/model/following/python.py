"""Notices a change to anything in Python that a model can reach."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from samewise.capture import private
from samewise.capture.holders import (
    ABSENT,
    WHOLE,
    ArrayBytes,
    Attributes,
    Contents,
    Definition,
    Globals,
    Holder,
    Items,
    Place,
    Variable,
)
from samewise.capture.runs import LOCK
from samewise.capture.survey import Survey
from samewise.model.following.layouts import Row, rows_of, version_word
from samewise.model.following.words import ADDRESS, ALL_BITS, EXPECTED, Words, read

_Entry: TypeAlias = "tuple[Holder, Contents]"
_MOST_BYTES_COMPARED = 1 << 14
_values_of, _setting_of = operator.methodcaller("values"), operator.methodcaller("get", ABSENT)


class Change(NamedTuple):
    place: Place
    value: Any


class _Polled:
    """Compares the holders that have no rows, with few steps of Python for each kind that a model may have many of."""

    def __init__(self, entries: list[_Entry], ordered: list[_Entry]) -> None:
        self._ordered, self._orders = [holder.owner for holder, _ in ordered], [list(each) for _, each in ordered]
        dicts, sets, variables, self._others = [], [], [], []
        for entry in entries:
            holder, contents = entry
            is_whole = not holder.skipped and type(holder.owner).__module__ in ("builtins", "collections")
            if is_whole and type(holder) in (Items, Attributes):
                dicts.append(entry)
            elif is_whole and type(holder.owner) is set:
                sets.append(entry)
            elif isinstance(holder, Variable) and not holder.changes(contents, holder.read()):
                variables.append(holder.owner)
            else:
                self._others.append(entry)
        self._dicts, self._lengths = [holder.owner for holder, _ in dicts], [len(contents) for _, contents in dicts]
        self._filled = [holder.owner for holder, contents in dicts if contents]
        self._keys = [key for _, contents in dicts for key in contents]
        self._values = [value for _, contents in dicts for value in contents.values()]
        self._sets, self._members = [holder.owner for holder, _ in sets], [contents[WHOLE] for _, contents in sets]
        self._variables, self._settings = variables, list(map(_setting_of, variables))

    def are_the_same(self) -> bool:
        for holder, contents in self._others:
            if holder.changes(contents, holder.read()):
                return False
        return (
            self._sets == self._members
            and list(map(list, self._ordered)) == self._orders
            and all(map(operator.is_, map(_setting_of, self._variables), self._settings))
            and (not self._dicts or self._dicts_are_the_same())
        )

    def _dicts_are_the_same(self) -> bool:
        values = itertools.chain.from_iterable(map(_values_of, self._filled))
        return (
            list(map(len, self._dicts)) == self._lengths
            and all(map(operator.is_, values, self._values))
            and all(map(operator.is_, itertools.chain.from_iterable(self._filled), self._keys))
        )


class _Tables(NamedTuple):
    """`owners` has the entry of each row, and the first `versions` rows are those of dicts."""

    words: Words
    owners: list[_Entry]
    versions: int
    polled: _Polled | None


class PythonWatch:
    """Holds the holders of surveys, with what they held. Only `holds` may be called without a lock."""

    def __init__(self, survey: Survey) -> None:
        self._entries: dict[tuple[int, type], _Entry] = {}
        self.add(survey)

    def add(self, survey: Survey) -> None:
        """The survey must be of the state that is being watched, and may reach further."""
        unwatched = {id(each) for module in survey.modules for each in private.bookkeeping_of(module)}
        for identity, (holder, contents) in survey.holders.items():
            if id(holder.owner) not in unwatched and (contents or isinstance(holder, Items) or not holder.skipped):
                earlier, held = self._entries.setdefault(identity, _affordable(holder, contents))
                if isinstance(holder, Globals) and isinstance(earlier, Globals) and holder is not earlier:
                    holder.names.update(earlier.names)
                    self._entries[identity] = holder, contents | held
        self._tables = self._tabulate()

    def holds(self) -> bool:
        """If not, `changes` has the last word."""
        words, owners, versions, polled = self._tables
        row = words.first_change()
        while row is not None:
            holder, contents = owners[row]
            if row < versions:
                # A dict has been written, perhaps at a key that does not matter.
                version = read(int(words.rows[row, ADDRESS]))
                if holder.changes(contents, holder.read()):
                    return False
                words.rows[row, EXPECTED] = version
            elif not _is_being_traced(holder) or holder.changes(contents, holder.read()):
                return False
            row = words.first_change(row + 1)
        return polled is None or polled.are_the_same()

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

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside, all that can be set is as it was when the watch held. Other threads' compiled calls wait."""
        with contextlib.ExitStack() as stack:
            if not self.holds():
                stack.enter_context(LOCK)
                for holder, before in list(self._entries.values()):
                    if holder.can_be_set and holder.changes(before, now := holder.read()):
                        stack.callback(holder.restore, now)
                        holder.restore(before)
            yield

    def _tabulate(self) -> _Tables:
        versioned: list[tuple[Row, _Entry]] = []
        exact: list[tuple[Row, _Entry]] = []
        others = []
        for entry in self._entries.values():
            holder, contents = entry
            if (address := version_word(holder)) is not None:
                # No dict has this version, so the first call compares each one.
                versioned.append(((address, ALL_BITS, ALL_BITS), entry))
            elif (rows := rows_of(holder, contents)) is not None:
                exact += [(row, entry) for row in rows]
            else:
                others.append(entry)
        every = versioned + exact
        words, owners = Words([row for row, _ in every]), [entry for _, entry in every]
        # `move_to_end` leaves the version as it was.
        ordered = [
            (h, held) for _, (h, held) in versioned if type(h.owner) is OrderedDict and len(h.owner) == len(held) > 1
        ]
        return _Tables(words, owners, len(versioned), _Polled(others, ordered) if others or ordered else None)


def _is_being_traced(holder: Holder) -> bool:
    return isinstance(holder, Definition) and holder.owner in Definition.set_aside


def _affordable(holder: Holder, contents: Contents) -> _Entry:
    """A call cannot read all of a large array."""
    if not isinstance(holder, ArrayBytes):
        return holder, contents
    sampled = ArrayBytes(holder.name, holder.owner, _MOST_BYTES_COMPARED)
    return sampled, sampled.read()
