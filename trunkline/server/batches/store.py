"""Stores files and batches, isolated by tenant and subtenant. A file is stored as its lines."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Literal

from trunkline.errors import InvalidRequestError, NotFoundError
from trunkline.protocol.cache_control import Scope
from trunkline.server.batches.records import BatchApi, BatchRecord, BatchStatus, Line, LineResult
from trunkline.server.http.serialization import Json, to_json
from trunkline.server.storage.database import IN_SCOPE, Database
from trunkline.server.storage.usage_totals import build_totals_schema, is_over_limit
from trunkline.server.tenants import Principal

MAX_DISK_BYTES_PER_TENANT, MAX_MEMORY_BYTES_PER_TENANT = 2 << 30, 512 << 20
MAX_ACTIVE_BATCHES_PER_TENANT = 1000
_OBJECT_OVERHEAD_BYTES, _LINE_OVERHEAD_BYTES = 4096, 128
PAGE_LINES = 256
_PAGE_BYTES = 1 << 20
# A part is a file that only its parent batch can access. A batch has `active_input`, its input file, until it ends.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS objects (
    id TEXT PRIMARY KEY, kind TEXT, tenant TEXT, subtenant TEXT, expires REAL, size INTEGER, body TEXT,
    parent TEXT, active_input TEXT
);
CREATE INDEX IF NOT EXISTS by_owner ON objects (tenant, subtenant, kind, id);
CREATE INDEX IF NOT EXISTS by_expiry ON objects (expires);
CREATE INDEX IF NOT EXISTS by_parent ON objects (parent) WHERE parent IS NOT NULL;
CREATE INDEX IF NOT EXISTS active_batches ON objects (tenant, active_input) WHERE active_input IS NOT NULL;
CREATE TABLE IF NOT EXISTS lines (file TEXT, number INTEGER, data BLOB, PRIMARY KEY (file, number));
CREATE TRIGGER IF NOT EXISTS contents_removed AFTER DELETE ON objects BEGIN
    DELETE FROM lines WHERE file = old.id OR file IN (SELECT id FROM objects WHERE parent = old.id);
    DELETE FROM objects WHERE parent = old.id;
END;
{build_totals_schema("objects")}
"""
_IS_VISIBLE = "kind = :kind AND tenant = :tenant AND subtenant = :subtenant AND expires > :now"

Kind = Literal["file", "part"] | BatchApi


def _get_visibility_values(principal: Principal, kind: Kind) -> Json:
    return {"kind": kind, "tenant": principal.tenant, "subtenant": principal.subtenant, "now": time.time()}


def _insert_object(
    database: sqlite3.Connection,
    principal: Principal,
    kind: Kind,
    body: Json,
    expires_at: float,
    parent_id: str | None = None,
) -> None:
    owner, text = (principal.tenant, principal.subtenant), to_json(body)
    database.execute(
        "INSERT INTO objects VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)",
        (body["id"], kind, *owner, expires_at, len(text) + _OBJECT_OVERHEAD_BYTES, text, parent_id),
    )


def _insert_lines(database: sqlite3.Connection, file_id: str, lines: list[Line]) -> None:
    database.executemany("INSERT INTO lines VALUES (?, ?, ?)", ((file_id, *line) for line in lines))
    size = sum(len(line.data) + _LINE_OVERHEAD_BYTES for line in lines)
    database.execute("UPDATE objects SET size = size + ? WHERE id = ?", (size, file_id))


def _load_batch(database: sqlite3.Connection, batch_id: str) -> BatchRecord:
    if row := database.execute("SELECT body FROM objects WHERE id = ?", (batch_id,)).fetchone():
        return BatchRecord(**json.loads(row[0]))
    raise NotFoundError("batch_id", "the batch has been deleted.")


def _save_batch(database: sqlite3.Connection, batch: BatchRecord) -> None:
    values = (to_json(asdict(batch)), batch.input_file_id if batch.is_active else None, batch.id)
    database.execute("UPDATE objects SET body = ?, active_input = ? WHERE id = ?", values)


def build_file_object(file_id: str, filename: str, purpose: str, byte_count: int, expires_at: float) -> Json:
    return {
        "id": file_id,
        "object": "file",
        "bytes": byte_count,
        "created_at": int(time.time()),
        "expires_at": int(expires_at),
        "filename": filename,
        "purpose": purpose,
        "status": "processed",
    }


class BatchStore:
    def __init__(self, directory: Path | None) -> None:
        """Persist everything in `directory`, or keep it in memory if that is `None`."""
        self._database = Database(directory and directory / "batches-v1.sqlite", _SCHEMA)
        self._is_persistent = directory is not None

    async def add_file(self, principal: Principal, file_object: Json, lines: list[Line], expires_at: float) -> None:
        def insert_rows(database: sqlite3.Connection) -> None:
            _insert_object(database, principal, "file", file_object, expires_at)
            _insert_lines(database, file_object["id"], lines)
            self._check_write(database, principal, "file")

        await self._database.write(insert_rows)

    async def add_batch(self, principal: Principal, batch: BatchRecord, input_lines: list[Line] | None = None) -> None:
        """Add `batch`, whose input is `input_lines` or else an existing file."""

        def insert_rows(database: sqlite3.Connection) -> None:
            expires_at = batch.expires_at + batch.retention_seconds
            part_ids = {batch.output_file_id, batch.error_file_id} | ({batch.input_file_id} if input_lines else set())
            for part_id in part_ids:
                _insert_object(database, principal, "part", {"id": part_id}, expires_at, batch.id)
            _insert_lines(database, batch.input_file_id, input_lines or [])
            _insert_object(database, principal, batch.api, asdict(batch), expires_at)
            _save_batch(database, batch)
            self._check_write(database, principal, "batch")
            query = "SELECT count(*) FROM objects WHERE tenant = ? AND active_input IS NOT NULL"
            if database.execute(query, (principal.tenant,)).fetchone()[0] > MAX_ACTIVE_BATCHES_PER_TENANT:
                message = f"a tenant may have at most {MAX_ACTIVE_BATCHES_PER_TENANT} batches that have not ended."
                raise InvalidRequestError("batch", message)

        await self._database.write(insert_rows)

    async def get_object(self, principal: Principal, kind: Kind, object_id: str, field_path: str) -> Json:
        query = f"SELECT body FROM objects WHERE id = :id AND {_IS_VISIBLE}"
        values = _get_visibility_values(principal, kind) | {"id": ascii(object_id)[1:-1]}
        if row := await self._database.read(lambda database: database.execute(query, values).fetchone()):
            return json.loads(row[0])
        raise NotFoundError(field_path, f"no {'file' if kind == 'file' else 'batch'} has this ID. It may have expired.")

    async def get_batch(self, principal: Principal, api: BatchApi, batch_id: str) -> BatchRecord:
        return BatchRecord(**await self.get_object(principal, api, batch_id, "batch_id"))

    async def list_objects(
        self, principal: Principal, kind: Kind, cursor: str, limit: int, *, is_ascending: bool, purpose: str = ""
    ) -> tuple[list[Json], bool]:
        """Return up to `limit` objects after the ID `cursor`, by creation time, and whether more follow."""
        condition, order = ("id > :cursor", "ASC") if is_ascending else ("id < :cursor", "DESC")
        query = f"""SELECT body FROM objects WHERE {_IS_VISIBLE} AND {condition if cursor else "TRUE"}
            AND (:purpose = '' OR json_extract(body, '$.purpose') = :purpose) ORDER BY id {order} LIMIT :limit"""
        values = _get_visibility_values(principal, kind) | {"cursor": cursor, "purpose": purpose, "limit": limit + 1}
        bodies = await self._database.read(
            lambda database: [json.loads(body) for (body,) in database.execute(query, values)]
        )
        return bodies[:limit], len(bodies) > limit

    async def delete_object(self, object_id: str) -> None:
        """Delete an object that `get_object` has returned. The active batches that read it are cancelled."""

        def delete_rows(database: sqlite3.Connection) -> None:
            database.execute("DELETE FROM objects WHERE id = ?", (object_id,))
            for (batch_id,) in database.execute(
                "SELECT id FROM objects WHERE active_input = ?", (object_id,)
            ).fetchall():
                _request_cancellation(database, batch_id)

        await self._database.delete(delete_rows)

    async def erase_scope(self, scope: Scope) -> dict[str, int]:
        def delete_rows(database: sqlite3.Connection) -> dict[str, int]:
            query = f"SELECT kind, count(*) FROM objects WHERE {IN_SCOPE} GROUP BY kind"
            counts = Counter(dict(database.execute(query, scope._asdict())))
            database.execute(f"DELETE FROM objects WHERE {IN_SCOPE}", scope._asdict())
            return {"files": counts["file"], "batches": counts["openai"] + counts["anthropic"]}

        self._database.record_erasure(scope)
        return await self._database.delete(delete_rows)

    async def delete_expired(self) -> None:
        """An expired input file is hidden at once, but is deleted only after its batches have ended."""
        query = """DELETE FROM objects WHERE expires <= ? AND parent IS NULL
            AND id NOT IN (SELECT active_input FROM objects WHERE active_input IS NOT NULL)"""
        await self._database.delete_expired(lambda database: database.execute(query, (time.time(),)))

    async def iter_pages(self, file_id: str) -> AsyncIterator[list[Line]]:
        """Yield the file's lines in order, in pages of bounded size. A deleted file has no lines."""
        query = "SELECT number, data FROM lines WHERE file = ? AND number > ? ORDER BY number"
        page = [Line(0, b"")]
        while page := await self._read_page(
            lambda database, after=page[-1].number: database.execute(query, (file_id, after))
        ):
            yield page

    async def read_lines(self, file_id: str, numbers: list[int]) -> list[Line]:
        """Return one page of the lines with `numbers`, in that order, up to the first that does not exist."""

        def select_rows(database: sqlite3.Connection) -> Iterable[tuple[int, bytes]]:
            query = "SELECT number, data FROM lines WHERE file = ? AND number = ?"
            return takewhile(bool, (database.execute(query, (file_id, number)).fetchone() for number in numbers))

        return await self._read_page(select_rows)

    async def list_active_batches(self) -> list[tuple[Principal, BatchRecord]]:
        query = "SELECT id, tenant, subtenant, body FROM objects WHERE active_input IS NOT NULL"
        return await self._database.read(
            lambda database: [
                (Principal(tenant, False, subtenant), BatchRecord(**json.loads(body)))
                for _, tenant, subtenant, body in sorted(database.execute(query))
            ]
        )

    async def list_finished_lines(self, batch: BatchRecord) -> set[int]:
        query, values = "SELECT number FROM lines WHERE file IN (?, ?)", (batch.output_file_id, batch.error_file_id)
        return await self._database.read(lambda database: {number for (number,) in database.execute(query, values)})

    async def reload_batch(self, batch_id: str) -> BatchRecord:
        return await self._database.read(lambda database: _load_batch(database, batch_id))

    async def cancel_batch(self, batch_id: str) -> BatchRecord:
        return await self._database.delete(lambda database: _request_cancellation(database, batch_id))

    async def start_batch(self, batch_id: str, request_count: int) -> None:
        def update_row(database: sqlite3.Connection) -> None:
            batch = _load_batch(database, batch_id)
            batch.request_count = request_count
            if batch.status == "validating":
                batch.set_status("in_progress")
            _save_batch(database, batch)

        await self._database.write(update_row)

    async def add_results(self, principal: Principal, batch_id: str, results: list[LineResult]) -> bool:
        """Store `results` together with the batch's counts. Return whether the tenant is still within its limit."""

        def insert_rows(database: sqlite3.Connection) -> bool:
            batch = _load_batch(database, batch_id)
            for file_id, is_success in ((batch.output_file_id, True), (batch.error_file_id, False)):
                lines = [result.line for result in results if (result.outcome == "succeeded") == is_success]
                _insert_lines(database, file_id, lines)
            outcome_counts, token_counts = Counter(batch.outcome_counts), Counter(batch.token_counts)
            for result in results:
                outcome_counts[result.outcome] += 1
                token_counts.update(result.token_counts)
            batch.outcome_counts, batch.token_counts = dict(outcome_counts), dict(token_counts)
            _save_batch(database, batch)
            return not is_over_limit(database, principal, self._limit_bytes)

        return await self._database.write(insert_rows)

    async def end_batch(self, batch_id: str, status: BatchStatus, errors: list[Json]) -> None:
        """Set the final status, and start the retention period. An OpenAI batch's results become files."""

        def update_rows(database: sqlite3.Connection) -> None:
            batch = _load_batch(database, batch_id)
            batch.set_status(status)
            batch.errors, expires_at = errors, time.time() + batch.retention_seconds
            _save_batch(database, batch)
            database.execute("DELETE FROM objects WHERE id = ? AND parent = ?", (batch.input_file_id, batch_id))
            database.execute("UPDATE objects SET expires = ?1 WHERE id = ?2 OR parent = ?2", (expires_at, batch_id))
            file_names = {batch.output_file_id: "output", batch.error_file_id: "error"} if batch.api == "openai" else {}
            for file_id, name in file_names.items():
                query = "SELECT total(length(data)) FROM lines WHERE file = ?"
                if byte_count := int(database.execute(query, (file_id,)).fetchone()[0]):
                    body = build_file_object(
                        file_id, f"{batch_id}_{name}.jsonl", "batch_output", byte_count, expires_at
                    )
                    query = "UPDATE objects SET kind = 'file', parent = NULL, body = ? WHERE id = ?"
                    database.execute(query, (to_json(body), file_id))

        await self._database.write(update_rows)

    @property
    def _limit_bytes(self) -> int:
        return MAX_DISK_BYTES_PER_TENANT if self._is_persistent else MAX_MEMORY_BYTES_PER_TENANT

    def _check_write(self, database: sqlite3.Connection, principal: Principal, field_path: str) -> None:
        if self._database.was_erased(principal):
            raise InvalidRequestError(field_path, "was not stored, because DELETE /v1/data ran during this request.")
        if is_over_limit(database, principal, self._limit_bytes):
            raise InvalidRequestError(
                field_path,
                f"exceeds the limit of {self._limit_bytes >> 20} MiB per tenant. Delete files or batches first.",
            )

    async def _read_page(self, select_rows: Callable[..., Iterable[tuple[int, bytes]]]) -> list[Line]:
        def read_rows(database: sqlite3.Connection) -> list[Line]:
            page, byte_count = [], 0
            for number, data in select_rows(database):
                page.append(Line(number, data))
                byte_count += len(data)
                if byte_count >= _PAGE_BYTES or len(page) == PAGE_LINES:
                    break
            return page

        return await self._database.read(read_rows)


def _request_cancellation(database: sqlite3.Connection, batch_id: str) -> BatchRecord:
    batch = _load_batch(database, batch_id)
    if batch.status in ("validating", "in_progress"):
        batch.set_status("cancelling")
        _save_batch(database, batch)
    return batch
