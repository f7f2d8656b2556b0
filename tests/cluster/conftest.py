import pytest

from faults import StoreServer
from harness import forget_foreign_variables
from release import Release

forget_foreign_variables()


@pytest.fixture(scope="session", autouse=True)
def store_server():
    with StoreServer() as server:
        yield server


@pytest.fixture
def store(store_server):
    return store_server.store


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [(f"release {each.name}", each.diagnosis()) for each in Release.installed]
    return report
