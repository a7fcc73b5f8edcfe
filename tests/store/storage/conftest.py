from tests.harness.postgres import database, postgres  # noqa: F401
