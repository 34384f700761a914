"""A field's form. Its kind, dtype and rank are those of its live values, but an axis that has varied stays ragged.

A fast consumer empties a field all the time. If the ragged axis went with the values, padding and token counts would
depend on timing.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from msgspec.structs import replace

from headrace.protocol.cells import MIXED, NO_VALUES, VARIES, Form, merge_forms


@dataclass(slots=True)
class Family:
    """A field's values of one kind, dtype and rank."""

    form: Form  # covers all that the field has had
    chunks: int = 0  # these two count only the live values
    nbytes: int = 0


class Forms:
    """Counts in place of a scan, since a field that is put row by row has a chunk for each row."""

    def __init__(self) -> None:
        self.families: dict[tuple[str, str, int], Family] = {}
        self._merged: Form | None = None

    def cover(self, form: Form) -> Family:
        """The form's family, made wide enough for it."""
        key = form.kind, form.dtype, len(form.shape)
        family = self.families.get(key)
        if family is None:
            family = self.families[key] = Family(form)
        known = family.form
        may_widen = known.shape.count(VARIES) < len(known.shape) or (form.listed and not known.listed)
        if may_widen and (wider := merge_forms(known, form)) != known:
            family.form, self._merged = wider, None
        return family

    def cover_all(self, other: Forms) -> None:
        for family in other.families.values():
            self.cover(family.form)

    def add(self, form: Form, nbytes: int) -> Family:
        family = self.cover(form)
        if not family.nbytes:
            self._merged = None
        family.chunks += 1
        family.nbytes += nbytes
        return family

    def remove(self, family: Family, nbytes: int, whole_chunk: bool) -> None:
        family.chunks -= whole_chunk
        family.nbytes -= nbytes
        if not family.nbytes:
            self._merged = None

    def reset(self) -> None:
        """As if all the values had gone."""
        for family in self.families.values():
            family.chunks = family.nbytes = 0
        self._merged = None

    def live(self) -> list[Form]:
        return [family.form for family in self.families.values() if family.chunks]

    def dtypes(self) -> list[str]:
        """Those of the live elements. An empty tensor has none, and its dtype is often an accident."""
        return [family.form.dtype for family in self.families.values() if family.form.dtype and family.nbytes]

    def merged(self) -> Form:
        if self._merged is None:
            self._merged = self._merge()
        return self._merged

    def _merge(self) -> Form:
        live, dtypes = self.live(), set(self.dtypes())
        if len(live) < 2:
            return live[0] if live else NO_VALUES
        if len(dtypes) > 1:
            return Form(MIXED)
        form = reduce(merge_forms, live)
        return replace(form, dtype=dtypes.pop()) if dtypes else form
