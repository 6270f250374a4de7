import pytest

from tests.vision.models import save_idefics, save_molmo, save_qwen


@pytest.fixture(scope="session")
def molmo(tmp_path_factory):
    save_molmo(folder := tmp_path_factory.mktemp("molmo"))
    return folder


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    save_qwen(folder := tmp_path_factory.mktemp("qwen"))
    return folder


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    save_idefics(folder := tmp_path_factory.mktemp("idefics"))
    return folder
