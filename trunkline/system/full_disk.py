"""Deleting from a SQLite database on a full disk."""

import sqlite3
from collections.abc import Callable

# SQLite reports a lack of inodes as CANTOPEN, and an exceeded disk quota as IOERR_WRITE.
_NO_SPACE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR_WRITE)


def run_deletion[ResultT](run_transaction: Callable[[str], ResultT]) -> ResultT:
    """Call `run_transaction(journal_mode)`, and again with the journal in memory if the disk has no space for it.

    A crash during the second commit can corrupt the database, so that mode is used only to free space.
    """
    try:
        return run_transaction("DELETE")
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorcode", None) not in _NO_SPACE_CODES:
            raise
    return run_transaction("MEMORY")
