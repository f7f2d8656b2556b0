import pytest

from harness import Server, forget_foreign_variables

SHOWN_LOG_LINES = 60

forget_foreign_variables()


@pytest.fixture(scope="session")
def server():
    """For all the tests that need no settings of their own. They kill what they create."""
    with Server() as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for running in Server.running:
            tail = running.log_text.splitlines()[-SHOWN_LOG_LINES:]
            report.sections.append(("log of thawbox serve", "\n".join(tail)))
    return report
