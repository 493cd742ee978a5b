import pytest

from sparkconsole.folders import state_folder
from sparkconsole.layout.memory import (
    abandoned_clusters,
    choose_to_observe,
    choose_to_start,
    overrides_restored_on_failure,
    remember_launch,
    remember_stop,
)
from worker.errors import SparkError


def launch(name, *overrides):
    remember_launch(choose_to_start(name, overrides))


def test_left_out_means_the_running_one_then_the_last_used_then_local(sandbox):
    assert choose_to_observe(None, None).name == "local"
    for name in ("first", "second"):
        sandbox.write_layout("a/b", name)
        launch(name)
    remember_stop("second")
    assert choose_to_observe(None, None).name == "first"
    remember_stop("first")
    assert choose_to_observe(None, None).name == "second"


def test_overrides_are_remembered_unless_their_start_fails(sandbox):
    launch("local", "context=99")
    mistake = choose_to_start("local", ["model=no/such", "cluster.hosts=far"])
    with pytest.raises(SparkError), overrides_restored_on_failure(mistake):
        remember_launch(mistake)
        raise SparkError("it failed")
    assert choose_to_observe("local", None).layout.cluster.hosts == ["far"]
    assert choose_to_start("local", None).overrides == ("context=99",)
    assert choose_to_start("local", []).layout.context == 4096


def test_a_running_layout_can_be_stopped_after_its_file_is_gone(sandbox):
    path = sandbox.write_layout("a/b", hosts=["x", "y"]).rename(sandbox.folder / "moved.toml")
    launch(str(path))
    path.unlink()
    assert choose_to_observe("moved", None).layout.cluster.hosts == ["x", "y"]


@pytest.mark.parametrize(
    ("content", "message"), [('{"format": 2}', "newer sparkconsole"), ("{", "mend or remove it")]
)
def test_state_that_cannot_be_read_is_named_and_left_alone(sandbox, content, message):
    state_folder().mkdir(parents=True)
    (path := state_folder() / "layouts.json").write_text(content)
    with pytest.raises(SparkError, match=message):
        remember_stop("local")
    assert path.read_text() == content


def test_a_remembered_relative_folder_means_the_same_from_anywhere(sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.folder)
    launch("local", "model=./m")
    monkeypatch.chdir("/")
    assert choose_to_start("local", None).layout.model == str(sandbox.folder / "m")


def test_hosts_that_never_confirmed_a_stop_are_remembered_until_they_do(sandbox):
    launch("local", "cluster.hosts=me@far")
    launch("local")
    remember_stop("local")
    assert [cluster.hosts for cluster in abandoned_clusters(choose_to_observe("local", None))] == [["me@far"]]
    remember_stop("local", everywhere=True)
    assert abandoned_clusters(choose_to_observe("local", None)) == []
