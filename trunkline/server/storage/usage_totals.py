"""The bytes that each tenant and subtenant stores, kept by triggers so that a write never sums the rows."""

import sqlite3

from trunkline.server.tenants import Principal

# A subtenant below this fraction of its tenant's limit is admitted until the tenant holds twice the limit.
_GUARANTEED_FRACTION = 1 / 16


def build_totals_schema(table: str) -> str:
    """Return the statements that add the totals to `table`, which has the columns `tenant`, `subtenant` and `size`."""

    def format_addition(row: str, sign: str) -> str:
        return f"""
        INSERT INTO tenant_totals VALUES ({row}.tenant, {sign}{row}.size)
            ON CONFLICT (tenant) DO UPDATE SET size = size + excluded.size;
        INSERT INTO owner_totals VALUES ({row}.tenant, {row}.subtenant, {sign}{row}.size)
            ON CONFLICT (tenant, subtenant) DO UPDATE SET size = size + excluded.size;
        DELETE FROM tenant_totals WHERE tenant = {row}.tenant AND size = 0;
        DELETE FROM owner_totals WHERE tenant = {row}.tenant AND subtenant = {row}.subtenant AND size = 0;"""

    return f"""
    CREATE TABLE IF NOT EXISTS tenant_totals (tenant TEXT PRIMARY KEY, size INTEGER);
    CREATE TABLE IF NOT EXISTS owner_totals (
        tenant TEXT, subtenant TEXT, size INTEGER, PRIMARY KEY (tenant, subtenant)
    );
    CREATE INDEX IF NOT EXISTS by_usage ON owner_totals (tenant, size);
    INSERT OR REPLACE INTO tenant_totals SELECT tenant, sum(size) FROM {table} GROUP BY tenant;
    INSERT OR REPLACE INTO owner_totals SELECT tenant, subtenant, sum(size) FROM {table} GROUP BY tenant, subtenant;
    CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON {table} BEGIN {format_addition("new", "+")} END;
    CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON {table} BEGIN {format_addition("old", "-")} END;
    CREATE TRIGGER IF NOT EXISTS resized AFTER UPDATE OF size ON {table} BEGIN
        {format_addition("new", "+")} {format_addition("old", "-")}
    END"""


def get_tenant_bytes(connection: sqlite3.Connection, tenant: str) -> int:
    return connection.execute("SELECT total(size) FROM tenant_totals WHERE tenant = ?", (tenant,)).fetchone()[0]


def is_over_limit(connection: sqlite3.Connection, principal: Principal, limit_bytes: int) -> bool:
    """Return whether the principal's last write must be rejected. One subtenant cannot lock out the others."""
    query = "SELECT total(size) FROM owner_totals WHERE tenant = ? AND subtenant = ?"
    [own_bytes] = connection.execute(query, (principal.tenant, principal.subtenant)).fetchone()
    is_small = own_bytes <= limit_bytes * _GUARANTEED_FRACTION
    return get_tenant_bytes(connection, principal.tenant) > limit_bytes * (2 if is_small else 1)
