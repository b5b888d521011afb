"""A tier's SQLite index: its blocks, their owners, their expiry times and their leases."""

import json
import logging
import sqlite3
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from trunkline.offload.change_log import ChangeLog
from trunkline.protocol.cache_control import Namespace, Scope
from trunkline.scheduler.cache.lease_table import Lease

logger = logging.getLogger(__name__)

# Table and column names are the stored format: they do not follow renames in the code.
_SCHEMA = (
    "CREATE TABLE secret (value BLOB NOT NULL)",
    """CREATE TABLE blocks (
        digest TEXT, fingerprint TEXT, parent TEXT, depth INTEGER, tenant TEXT, subtenant TEXT, size INTEGER,
        used REAL, keep_until REAL, leased_until REAL, PRIMARY KEY (digest, fingerprint)
    ) WITHOUT ROWID""",
    # Deeper blocks are evicted first, so the remainder of a prefix is still a prefix.
    "CREATE INDEX eviction_order ON blocks (max(used, leased_until), depth DESC)",
    "CREATE INDEX by_deadline ON blocks (keep_until)",
    "CREATE TABLE totals (tenant TEXT, subtenant TEXT, size INTEGER, PRIMARY KEY (tenant, subtenant))",
    """CREATE TRIGGER added AFTER INSERT ON blocks BEGIN
        INSERT INTO totals VALUES (new.tenant, new.subtenant, new.size)
            ON CONFLICT (tenant, subtenant) DO UPDATE SET size = size + new.size;
    END""",
    """CREATE TRIGGER removed AFTER DELETE ON blocks BEGIN
        UPDATE totals SET size = size - old.size WHERE tenant = old.tenant AND subtenant = old.subtenant;
        DELETE FROM totals WHERE tenant = old.tenant AND subtenant = old.subtenant AND size = 0;
    END""",
    """CREATE TABLE leases (
        id TEXT, lessor TEXT, tenant TEXT, subtenant TEXT, digest BLOB, blocks INTEGER, seconds REAL, until REAL,
        holder TEXT, label TEXT, PRIMARY KEY (id, lessor)
    )""",
)
_LEASE_COLUMNS = "tenant, subtenant, digest, blocks, seconds, until, holder, label"
_LEASE_COLUMN_TYPES = (str, str, bytes, int, float, float, str, str)
_MAX_SECRET_BYTES = 64
_HEX_HASH_LENGTH = 32
_MATCHES_HASHES = "digest IN (SELECT value FROM json_each(:digests)) AND fingerprint = :fingerprint"
_IN_SCOPE = "coalesce(:tenant, tenant) = tenant AND coalesce(:subtenant, subtenant) = subtenant"


class BlockKey(NamedTuple):
    block_hash: str
    fingerprint: str


class IndexEntry(NamedTuple):
    block_hash: str
    parent_hash: str | None
    depth: int
    tenant: str
    subtenant: str
    size_bytes: int
    last_used_at: float
    expires_at: float
    leased_until: float


def _serialize_lease(lease: Lease) -> tuple[object, ...]:
    owner = (lease.namespace.tenant, lease.namespace.subtenant)
    return (*owner, lease.block_hash, lease.block_count, lease.ttl_seconds, lease.expires_at, lease.holder, lease.group)


def _parse_lease(row: tuple[Any, ...]) -> Lease | None:
    tenant, subtenant, block_hash, block_count, ttl_seconds, expires_at, holder, group = row
    if tuple(map(type, row)) != _LEASE_COLUMN_TYPES or block_count < 1:
        return None
    return Lease(Namespace(tenant, subtenant), block_hash, block_count, ttl_seconds, expires_at, holder, group)


class BlockIndex:
    """The index within one transaction. Blocks of other fingerprints share the capacity, but never match."""

    def __init__(self, connection: sqlite3.Connection, fingerprint: str, replica: int = 0, writer: str = "") -> None:
        self._connection = connection
        self._replica_key = f"{fingerprint}/{replica}"
        self._fingerprint = fingerprint
        self.changes = ChangeLog(connection, writer, self._replica_key)

    def create_schema(self, secret: bytes) -> None:
        for statement in _SCHEMA:
            self._execute_query(statement)
        self._execute_query("INSERT INTO secret VALUES (:secret)", secret=secret)

    def get_secret(self) -> bytes:
        match self._execute_query("SELECT value FROM secret").fetchall():
            case [(bytes(secret),)] if len(secret) <= _MAX_SECRET_BYTES:
                return secret
        raise sqlite3.DataError("the index has no valid secret")

    def has_block(self, key: BlockKey) -> bool:
        query = "SELECT 1 FROM blocks WHERE digest = ? AND fingerprint = ?"
        return self._connection.execute(query, (key.block_hash, key.fingerprint)).fetchone() is not None

    def get_deadlines(self, block_hashes: list[str]) -> dict[str, float]:
        """Return the expiry time of each of `block_hashes` that is in the index."""
        return dict(self._execute_query(f"SELECT digest, keep_until FROM blocks WHERE {_MATCHES_HASHES}", block_hashes))

    def count_other_fingerprints(self, block_hashes: list[str]) -> int:
        """Count the `block_hashes` that are stored under another fingerprint."""
        query = "SELECT count(DISTINCT digest) FROM blocks WHERE digest IN (SELECT value FROM json_each(:digests))"
        return self._execute_query(f"{query} AND fingerprint != :fingerprint", block_hashes).fetchone()[0]

    def list_keys(self) -> set[BlockKey]:
        return {BlockKey(*row) for row in self._execute_query("SELECT digest, fingerprint FROM blocks")}

    def get_bytes_by_owner(self) -> dict[tuple[str, str], int]:
        return {(tenant, subtenant): size for tenant, subtenant, size in self._execute_query("SELECT * FROM totals")}

    def count_leased_bytes(self, now: float) -> int:
        query = "SELECT total(size) FROM blocks WHERE max(used, leased_until) > :now AND leased_until > :now"
        return int(self._execute_query(query, now=now).fetchone()[0])

    def add_block(self, entry: IndexEntry) -> None:
        key = (entry.block_hash, self._fingerprint)
        location = (entry.parent_hash, entry.depth, entry.tenant, entry.subtenant, entry.size_bytes)
        times = (entry.last_used_at, entry.expires_at, entry.leased_until)
        self._connection.execute("INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*key, *location, *times))

    def touch_blocks(self, block_hashes: list[str], last_used_at: float, expires_at: float) -> None:
        assignments = "used = max(used, :used), keep_until = max(keep_until, :keep_until)"
        self._execute_query(
            f"UPDATE blocks SET {assignments} WHERE {_MATCHES_HASHES}",
            block_hashes,
            used=last_used_at,
            keep_until=expires_at,
        )

    def protect_blocks(self, block_hashes: list[str], leased_until: float, *, only_if_leased: bool) -> None:
        assignments = "leased_until = max(leased_until, :until), keep_until = max(keep_until, :until)"
        condition = f"{_MATCHES_HASHES} AND (leased_until > 0 OR NOT :only_if_leased)"
        self._execute_query(
            f"UPDATE blocks SET {assignments} WHERE {condition}",
            block_hashes,
            until=leased_until,
            only_if_leased=only_if_leased,
        )

    def unprotect_blocks(self, block_hashes: list[str], known_lease_version: int) -> None:
        """Clear the lease protection of `block_hashes`, except under leases that the caller does not know of.

        Those are other replicas' leases, and any that a peer has written since `known_lease_version`. A hybrid block's
        hash starts with its main block's hash.
        """
        is_current = self.changes.get_peer_lease_version() == known_lease_version
        query = f"""WITH RECURSIVE covered (digest) AS (
            SELECT lower(hex(digest)) FROM leases WHERE lessor != :lessor AND lessor GLOB :fingerprint || '/*'
            UNION SELECT parent FROM covered JOIN blocks USING (digest)
                WHERE fingerprint = :fingerprint AND parent IS NOT NULL
        ) UPDATE blocks SET leased_until = 0
        WHERE {_MATCHES_HASHES} AND substr(digest, 1, {_HEX_HASH_LENGTH}) NOT IN covered"""
        self._execute_query(query, block_hashes, lessor=self._replica_key if is_current else "")

    def remove_blocks(self, block_hashes: list[str]) -> list[BlockKey]:
        return self._delete_rows(_MATCHES_HASHES, block_hashes)

    def remove_scope(self, scope: Scope) -> list[BlockKey]:
        self._execute_query(f"DELETE FROM leases WHERE {_IN_SCOPE}", tenant=scope.tenant, subtenant=scope.subtenant)
        return self._delete_rows(_IN_SCOPE, tenant=scope.tenant, subtenant=scope.subtenant)

    def remove_expired(self, now: float) -> list[BlockKey]:
        self._execute_query("DELETE FROM leases WHERE until < :now", now=now)
        return self._delete_rows("keep_until <= :now", now=now)

    def limit_age(self, max_age: float) -> None:
        self._execute_query("UPDATE blocks SET keep_until = used + :age WHERE keep_until > used + :age", age=max_age)
        self._execute_query(
            "UPDATE leases SET seconds = :age, until = until - seconds + :age WHERE seconds > :age", age=max_age
        )

    def evict_blocks(
        self, required_bytes: int, cutoff_time: float, tenant: str | None, reserved_bytes: Mapping[str, int]
    ) -> tuple[list[BlockKey], int]:
        """Evict `required_bytes`, or as much as possible, among blocks last used or leased before `cutoff_time`.

        Return the keys of the evicted blocks and the number of bytes freed.
        """
        evictable_bytes = {name: -byte_count for name, byte_count in reserved_bytes.items() if name != tenant}
        for (name, _), used_bytes in self.get_bytes_by_owner().items():
            if name in evictable_bytes:
                evictable_bytes[name] += used_bytes
        query = """SELECT digest, fingerprint, tenant, size FROM blocks WHERE max(used, leased_until) < :before
            AND tenant NOT IN (SELECT value FROM json_each(:kept)) ORDER BY max(used, leased_until), depth DESC"""
        rows = self._execute_query(
            query, before=cutoff_time, kept=json.dumps([name for name in evictable_bytes if evictable_bytes[name] <= 0])
        )
        victims, freed_bytes = [], 0
        for block_hash, fingerprint, owner, entry_size in rows:
            if freed_bytes >= required_bytes:
                break
            if evictable_bytes.get(owner, entry_size) >= entry_size:
                victims.append(BlockKey(block_hash, fingerprint))
                freed_bytes += entry_size
                if owner in evictable_bytes:
                    evictable_bytes[owner] -= entry_size
        rows.close()
        self._connection.executemany("DELETE FROM blocks WHERE digest = ? AND fingerprint = ?", victims)
        return victims, freed_bytes

    def save_leases(self, leases: Iterable[Lease]) -> None:
        """Insert or update `leases`. A renewing lease is never shortened, because a peer may have extended it."""
        self._write_lease_rows(
            f"""INSERT INTO leases (id, lessor, {_LEASE_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
            ON CONFLICT (id, lessor) DO UPDATE SET label = excluded.label,
                seconds = max(excluded.seconds, seconds * (holder = '')),
                until = max(excluded.until, until * (holder = ''))""",
            [(lease.id, self._replica_key, *_serialize_lease(lease)) for lease in leases],
        )

    def renew_leases(self, leases: Iterable[Lease]) -> None:
        """Extend the rows that still exist, so that a lease that a peer has released stays released."""
        self._write_lease_rows(
            "UPDATE leases SET until = max(until, ?) WHERE id = ? AND lessor = ?",
            [(lease.expires_at, lease.id, self._replica_key) for lease in leases],
        )

    def remove_leases(self, leases: Iterable[Lease]) -> None:
        self._write_lease_rows(
            "DELETE FROM leases WHERE id = ? AND lessor = ?", [(lease.id, self._replica_key) for lease in leases]
        )

    def remove_expired_leases(self, leases: Iterable[Lease]) -> None:
        """Delete the rows of `leases`, except those that a peer has extended."""
        self._connection.executemany(
            "DELETE FROM leases WHERE id = ? AND lessor = ? AND until <= ?",
            [(lease.id, self._replica_key, lease.expires_at) for lease in leases],
        )

    def load_leases(self, now: float) -> list[tuple[Lease, list[bytes]]]:
        """Return each unexpired lease whose blocks are all in the index, with the hashes of those blocks."""
        leased_query = "SELECT digest, parent FROM blocks WHERE fingerprint = :fingerprint AND leased_until > :now"
        parents, leases = dict(self._execute_query(leased_query, now=now)), []
        query = f"SELECT id, {_LEASE_COLUMNS} FROM leases WHERE lessor = :lessor AND until > :now"
        for lease_id, *row in self._execute_query(query, lessor=self._replica_key, now=now):
            if (lease := _parse_lease(tuple(row))) is None:
                logger.warning("Skipped a lease in the disk cache's index: its row has an invalid value.")
                continue
            # The flag has no column. It is the only other input of the stored id.
            lease.is_on_shared_block = lease_id != lease.id
            path: list[bytes] = []
            block_hash = lease.block_hash.hex()
            while block_hash in parents and len(path) < lease.block_count:
                path.append(bytes.fromhex(block_hash))
                block_hash = parents[block_hash]
            if len(path) == lease.block_count:
                leases.append((lease, path[::-1]))
        return leases

    def _write_lease_rows(self, statement: str, rows: list[tuple[object, ...]]) -> None:
        if rows and self._connection.executemany(statement, rows).rowcount:
            self.changes.record_lease_write()

    def _delete_rows(self, condition: str, block_hashes: Iterable[str] = (), **values: object) -> list[BlockKey]:
        rows = self._execute_query(
            f"SELECT digest, fingerprint FROM blocks WHERE {condition}", block_hashes, **values
        ).fetchall()
        self._execute_query(f"DELETE FROM blocks WHERE {condition}", block_hashes, **values)
        return [BlockKey(*row) for row in rows]

    def _execute_query(self, query: str, block_hashes: Iterable[str] = (), **values: object) -> sqlite3.Cursor:
        default_values = {"fingerprint": self._fingerprint, "digests": json.dumps(list(block_hashes))}
        return self._connection.execute(query, default_values | values)
