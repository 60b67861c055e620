"""Alembic's migrations of the cluster's database."""
