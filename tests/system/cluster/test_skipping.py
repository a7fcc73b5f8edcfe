import pytest

from tests.harness import postgres


def test_without_postgresql_its_tests_skip_and_the_summary_says_why(monkeypatch, pytestconfig):
    monkeypatch.setattr(postgres, "programs", lambda: None)
    with pytest.raises(pytest.skip.Exception, match="PostgreSQL"):
        postgres.require_postgres()
    assert "-ra" in pytestconfig.getini("addopts")
