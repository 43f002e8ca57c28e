import pytest

from jaxseg._utils.atomic import atomic
from jaxseg.errors import JaxsegError


def test_a_failure_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "a.txt", overwrite=True) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    path = tmp_path / "new" / "a.txt"
    with pytest.raises(JaxsegError, match="--overwrite"), atomic(path) as temporary:
        temporary.write_text("ours")
        path.write_text("theirs")
    assert path.read_text() == "theirs"


def test_our_own_folder_is_replaced_whole(tmp_path):
    path = tmp_path / "model.jaxseg"
    for name in ("first", "second"):
        with atomic(path, overwrite=True) as temporary:
            temporary.mkdir()
            (temporary / name).touch()
    assert sorted(tmp_path.rglob("*")) == [path, path / "second"]


def test_a_folder_of_other_files_is_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(JaxsegError, match="other files"), atomic(tmp_path, overwrite=True):
        pass
    assert (tmp_path / "thesis.tex").exists()
