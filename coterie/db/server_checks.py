"""Checks the configuration of the database server."""

from sqlalchemy import text

from coterie.db.database import Transaction, is_postgres


def list_unsafe_settings(tx: Transaction) -> list[str]:
    """Return a message for each Postgres setting that can lose data or prevent writes."""
    if not is_postgres(tx):
        return []
    settings = {
        row.name: row.setting for row in tx.execute(text("SELECT name, setting FROM pg_settings"))
    }
    problems = [
        f"{name} is off, so a crash can lose acknowledged events"
        for name in ("fsync", "synchronous_commit", "full_page_writes")
        if settings[name] == "off"
    ]
    if (encoding := settings["server_encoding"]) != "UTF8":
        problems.append(f"server_encoding is {encoding}: create the database with UTF8")
    if settings["transaction_read_only"] == "on":
        problems.append("the database is read-only: connect to the primary")
    return problems
