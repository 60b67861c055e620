"""Alembic's entry point, which runs the migrations on the connection that `ClusterDatabase` passes in."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
