import pytest

from tests.support.page import open_tab, running_browser


@pytest.fixture(scope="module")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with open_tab(browser) as page:
        yield page
