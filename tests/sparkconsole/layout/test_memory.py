import pytest

from sparkconsole.folders import state_folder
from sparkconsole.layout.memory import choose_to_observe, choose_to_start, remember_launch, remember_stop
from worker.errors import SparkError


def launch(name, *overrides, has_served=True):
    remember_launch(choose_to_start(name, overrides), has_served)


def test_left_out_means_the_running_one_then_the_last_used_then_local(sandbox):
    assert choose_to_observe(None, None).name == "local"
    for name in ("first", "second"):
        sandbox.write_layout("a/b", name)
        launch(name)
    remember_stop("second")
    assert choose_to_observe(None, None).name == "first"
    remember_stop("first")
    assert choose_to_observe(None, None).name == "second"


def test_overrides_are_remembered_once_they_have_served(sandbox):
    launch("local", "context=99")
    launch("local", "model=no/such", "cluster.hosts=far", has_served=False)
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
