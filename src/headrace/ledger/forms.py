"""A field's form, kept up to date as its values come and go."""

from __future__ import annotations

from functools import reduce

from msgspec.structs import replace

from headrace.protocol.cells import MIXED, NO_VALUES, VARIES, Form, merge_forms


class Family:
    """Counts of a field's live chunks that have one kind, dtype and rank."""

    __slots__ = ("chunks", "dtype", "extents", "kind", "listed", "nbytes")

    def __init__(self, form: Form) -> None:
        self.kind, self.dtype = form.kind, form.dtype
        self.chunks = self.listed = self.nbytes = 0
        self.extents: list[dict[int, int]] = [{} for _ in form.shape]  # for each axis, the chunks of each extent

    def form(self) -> Form:
        shape = tuple(next(iter(extents)) if len(extents) == 1 else VARIES for extents in self.extents)
        return Form(self.kind, self.dtype, shape, self.listed > 0)


class Forms:
    """Counts in place of a scan, since a field that is put row by row has a chunk for each row."""

    def __init__(self) -> None:
        self.families: dict[tuple[str, str, int], Family] = {}
        self._merged: Form | None = None

    def add(self, form: Form, nbytes: int) -> Family:
        key = form.kind, form.dtype, len(form.shape)
        family = self.families.get(key)
        if family is None:
            family = self.families[key] = Family(form)
        if not family.nbytes or (form.listed and not family.listed):
            self._merged = None
        family.chunks += 1
        family.listed += form.listed
        family.nbytes += nbytes
        for extents, extent in zip(family.extents, form.shape):
            if len(extents) == 1 and extent not in extents:
                self._merged = None
            extents[extent] = extents.get(extent, 0) + 1
        return family

    def shrink(self, family: Family, nbytes: int) -> None:
        """Some cells of a chunk have gone."""
        family.nbytes -= nbytes
        if not family.nbytes:
            self._merged = None

    def remove(self, family: Family, form: Form) -> None:
        """The last cell of a chunk has gone."""
        family.chunks -= 1
        family.listed -= form.listed
        if not family.chunks:
            del self.families[form.kind, form.dtype, len(form.shape)]
        if not family.chunks or (form.listed and not family.listed):
            self._merged = None
        for extents, extent in zip(family.extents, form.shape):
            extents[extent] -= 1
            if not extents[extent]:
                del extents[extent]
                if len(extents) == 1:
                    self._merged = None

    def dtypes(self) -> list[str]:
        """Those of the live elements. An empty tensor has none, and its dtype is often an accident."""
        return [family.dtype for family in self.families.values() if family.dtype and family.nbytes]

    def merged(self) -> Form:
        if self._merged is None:
            self._merged = self._merge()
        return self._merged

    def _merge(self) -> Form:
        if not self.families:
            return NO_VALUES
        form, dtypes = reduce(merge_forms, map(Family.form, self.families.values())), set(self.dtypes())
        if len(dtypes) > 1:
            return Form(MIXED)
        return replace(form, dtype=dtypes.pop()) if dtypes else form
