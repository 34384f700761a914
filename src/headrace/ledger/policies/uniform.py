"""Drops groups whose rows all have the same value of a tag, since they have nothing to teach (DAPO).

The ledger sees no values, so a client that writes a field of that name also gives each row's sum as a tag.
"""

from __future__ import annotations

from collections.abc import Sequence

from headrace.errors import InvalidArgument
from headrace.ledger.policies.base import Policy, many
from headrace.ledger.ready.index import ReadyIndex
from headrace.ledger.table import dropping
from headrace.ledger.table.records import Group
from headrace.ledger.table.rows import Rows
from headrace.protocol.cells import Write
from headrace.protocol.commands import Take
from headrace.protocol.options import PartitionSettings
from headrace.protocol.tags import Tags, visible


class UniformGroups(Policy):
    name = "drop_uniform"

    @classmethod
    def accepts(cls, settings: PartitionSettings, write: Write, tags: Sequence[Tags] | None, append: bool) -> bool:
        judged = settings.drop_uniform
        if all(column.name != judged for column in write.columns):
            return True
        if append:
            raise InvalidArgument(
                f"drop_uniform cannot judge `{judged}` in pieces: commit it whole, or give it as a tag"
            )
        return tags is not None and all(judged in each for each in tags)  # else the writer's handle is older than this

    def enforce(self, rows: Rows) -> None:
        dropping.drop_groups(self.table, list(filter(self._is_uniform, self.table.groups.of(rows))), "uniform")

    def _is_uniform(self, group: Group) -> bool:
        table, tag, values = self.table, self.table.settings.drop_uniform or "", []
        for row, tags in zip(group.rows, table.tags.read(group.rows)) if group.closed else ():
            if tag in tags:
                values.append(visible(tags[tag]))
            elif not any(row in rows for rows in table.replaced.values()):
                return False
        return len(values) > 1 and all(value == values[0] for value in values[1:])

    def why(self, index: ReadyIndex, take: Take) -> str:
        table, dropped = self.table, self.table.dropped_groups["uniform"]
        if not dropped or index.task is table.generator:
            return ""
        cause = f"dropped as uniform, with the same `{table.settings.drop_uniform}` on all its rows"
        if index.rows or index.task.handed:
            return f"{many(dropped, 'group')} so far, each {cause}"
        return f"every group that was judged ({dropped} so far) was {cause}"
