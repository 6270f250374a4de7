import functools

import pytest

from tests.vision.models import save_idefics, save_molmo, save_qwen, save_qwen3


@pytest.fixture(scope="session")
def molmo(tmp_path_factory):
    save_molmo(folder := tmp_path_factory.mktemp("molmo"))
    return folder


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    save_qwen(folder := tmp_path_factory.mktemp("qwen"))
    return folder


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    """A function from one of `QWEN3_FAMILIES` to a folder, which must not be changed."""

    @functools.cache
    def folder_of(family):
        save_qwen3(folder := tmp_path_factory.mktemp(family), family)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    save_idefics(folder := tmp_path_factory.mktemp("idefics"))
    return folder
