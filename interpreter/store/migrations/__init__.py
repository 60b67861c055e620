"""Alembic migrations. The revision in `alembic_version` is the format version of the database."""
