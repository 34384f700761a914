"""Which columns and rows a query can need, judged by its syntax tree.

DuckDB's plan would say so too, but a plan needs the columns' types, and that of a field of objects is known only once
it has been read.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from headrace.cli.layout import fold

Node = dict[str, Any]
_CLAUSES = ("where_clause", "group_expressions", "having", "qualify", "sample")


class Mentions:
    def __init__(self, tree: Node | None, tables: Collection[str]) -> None:
        """`tables` are the partition's names in SQL, folded. Without a tree, a query may need anything."""
        self._tables, self._nodes = tables, list(_nodes(tree))
        self._root: Node = tree["node"] if tree else {}
        self._names = {fold(name) for node in self._nodes for name in _names(node)}
        self._everything = tree is None or any(map(self._needs_everything, self._nodes))
        self._stars = [
            {fold(name) for name in node["exclude_list"] if isinstance(name, str)}
            for select in self._nodes
            if select.get("type") == "SELECT_NODE" and self._reads_rows(select["from_table"])
            for node in _nodes(list(select.values()), within_select=True)
            if node.get("class") == "STAR"
        ]

    def needs(self, column: str) -> bool:
        name = fold(column)
        return self._everything or name in self._names or any(name not in excluded for excluded in self._stars)

    def excludes(self, column: str) -> bool:
        """Such a column must exist, even if nothing reads it."""
        return any(fold(column) in excluded for excluded in self._stars)

    def first_rows(self) -> int | None:
        """The N of a plain `SELECT columns FROM rows LIMIT N`."""
        root = self._root
        if root.get("type") != "SELECT_NODE" or root["from_table"]["type"] != "BASE_TABLE" or root["cte_map"]["map"]:
            return None
        if any(map(root.get, _CLAUSES)) or root["from_table"].get("sample") or len(root["modifiers"]) != 1:
            return None
        kinds = {node["class"] for node in _nodes(root["select_list"]) if "class" in node}
        [limit] = root["modifiers"]
        if root["aggregate_handling"] != "STANDARD_HANDLING" or not kinds <= {"STAR", "COLUMN_REF"}:
            return None
        if limit["type"] != "LIMIT_MODIFIER" or limit.get("limit_type", "ROW_COUNT") != "ROW_COUNT" or limit["offset"]:
            return None
        constant = limit["limit"] or {}
        text = str(constant.get("literal", {}).get("text") or constant.get("value", {}).get("value"))
        return int(text) if constant.get("class") == "CONSTANT" and text.isdecimal() else None

    def _is_rows(self, node: Node) -> bool:
        return node.get("type") == "BASE_TABLE" and fold(node["table_name"]) in self._tables

    def _reads_rows(self, source: Node) -> bool:
        """Directly or in a join, and not through a subquery."""
        return any(map(self._is_rows, _nodes(source, within_select=True)))

    def _needs_everything(self, node: Node) -> bool:
        """These use columns without naming them."""
        if self._is_rows(node):
            whole_rows = {fold(each["column_names"][-1]) for each in self._nodes if each.get("class") == "COLUMN_REF"}
            return bool(node.get("column_name_alias")) or fold(node["alias"] or node["table_name"]) in whole_rows
        if node.get("type") == "TABLE_FUNCTION":
            return fold(node["function"]["function_name"]) in ("query", "query_table", "pragma_table_info")
        if node.get("type") == "PIVOT" or node.get("ref_type") == "NATURAL":
            return self._reads_rows(node)
        return node.get("class") == "POSITIONAL_REFERENCE" or (node.get("type") == "SHOW_REF" and not node["query"])


def _nodes(tree: Any, within_select: bool = False) -> Iterator[Node]:
    waiting = [tree]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += item
        elif isinstance(item, dict) and not (within_select and item.get("type") == "SELECT_NODE"):
            yield item
            waiting += item.values()


def _names(node: Node) -> list[str]:
    if node.get("class") == "FUNCTION":  # `tokens.len()` is parsed as the function `len` of the schema `tokens`
        return [node["catalog"], node["schema"]]
    if node.get("class") == "STAR":
        renamed = [each["key"] for each in node["rename_list"]]
        changed = [each["column"] for each in (*renamed, *node["qualified_exclude_list"])]
        return changed + [each["key"] for each in node["replace_list"]]
    return [*node.get("column_names", ()), *node.get("using_columns", ())]
