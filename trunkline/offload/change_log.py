"""The index's record of flushes and lease writes, through which servers that share a directory follow each other."""

import sqlite3
import time
from typing import NamedTuple

from trunkline.protocol.cache_control import MAX_LEASE_SECONDS, Scope

# A flush has no lessor. The table is optional, so an index without it keeps its schema version.
_SCHEMA = """CREATE TABLE IF NOT EXISTS changes (
    sequence INTEGER PRIMARY KEY, writer TEXT, lessor TEXT, tenant TEXT, subtenant TEXT
)"""


class PeerFlush(NamedTuple):
    sequence: int
    scope: Scope


class ChangeLog:
    """The log within one transaction. A peer is any other process, and `writer` identifies this one."""

    def __init__(self, connection: sqlite3.Connection, writer: str, lessor: str) -> None:
        self._connection, self._writer, self._lessor = connection, writer, lessor

    def create_table(self) -> None:
        self._connection.execute(_SCHEMA)

    def record_flush(self, scope: Scope) -> None:
        self._append_row(None, scope)

    def record_lease_write(self) -> None:
        self._append_row(self._lessor, Scope())

    def list_peer_flushes(self, after_sequence: int) -> list[PeerFlush]:
        rows = self._select_peer_rows(
            "sequence, tenant, subtenant", "lessor IS NULL AND sequence > ? ORDER BY sequence", after_sequence
        )
        return [PeerFlush(sequence, Scope(tenant, subtenant)) for sequence, tenant, subtenant in rows]

    def get_peer_lease_version(self) -> int:
        """Return a number that changes whenever a peer writes one of this lessor's leases, or 0 if none has."""
        rows = self._select_peer_rows("sequence", "lessor = ? ORDER BY sequence DESC LIMIT 1", self._lessor)
        return rows[0][0] if rows else 0

    def _select_peer_rows(self, columns: str, condition: str, value: object) -> list[tuple]:
        if not self._connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'changes'").fetchone():
            return []
        query = f"SELECT {columns} FROM changes WHERE writer != ? AND {condition}"
        return self._connection.execute(query, (self._writer, value)).fetchall()

    def _append_row(self, lessor: str | None, scope: Scope) -> None:
        """Replace this writer's earlier row with the same values, so that repeated changes do not grow the table."""
        self.create_table()
        [last_sequence] = self._connection.execute("SELECT coalesce(max(sequence), 0) FROM changes").fetchone()
        # The clock keeps the sequence increasing after the index has been replaced.
        sequence, values = max(last_sequence + 1, time.time_ns()), (self._writer, lessor, *scope)
        self._connection.execute(
            "DELETE FROM changes WHERE sequence < ? OR (writer = ? AND lessor IS ? AND tenant IS ? AND subtenant IS ?)",
            (sequence - MAX_LEASE_SECONDS * 10**9, *values),
        )
        self._connection.execute("INSERT INTO changes VALUES (?, ?, ?, ?, ?)", (sequence, *values))
