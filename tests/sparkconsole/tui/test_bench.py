from sparkconsole.bench import history
from sparkconsole.cluster.watched import Watched
from sparkconsole.tui.app import ConsoleApp
from tests.support.screen import screen_text, shows, told
from tests.support.scripted import Script, running


async def start(app, pilot, tg):
    await pilot.press("b")
    await shows(app, "Enter starts")
    await pilot.press(*"64", "down", *tg, "down", *"0,99x")
    await shows(app, "depth: should be a whole number")
    await pilot.press("backspace", "enter")


async def test_a_run_is_made_cut_short_resumed_compared_plotted_and_exported(sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.folder)
    hows = iter([None] * 3 + ["silence"])
    with running(Script(breaks=lambda body: body["max_tokens"] == 20 and next(hows, None))) as server:
        app = ConsoleApp(lambda prompter: Watched(server.url, None, None, None, prompter))
        async with app.run_test(size=(120, 40)) as pilot:
            await shows(app, "serving")
            await start(app, pilot, "20")
            await shows(app, r"left  pp64 tg20 @ d99 \(c1\), 2 of 2")
            await pilot.press("q")
            await shows(app, "A benchmark is running")
            await pilot.press("n", "x")
            await shows(app, "r Resume")
            assert "1 of 2 cells are not measured" in screen_text(app)
            await pilot.press("r")
            await shows(app, r"(?s)tg20 @ d99 +\d+\.\d\d ± .*b New")

            await start(app, pilot, "20")
            await shows(app, "(?s)run 2 · .*tg20 @ d99.*b New")
            await pilot.press("m", "down")
            await shows(app, r"2 depth runs compared")
            await pilot.press("k", "p")
            await shows(app, "Decode t/s against depth")
            assert "| test | #1 | #2 | difference |" in app.clipboard
            await pilot.press("e")
            await shows(app, "Save it where")
            await pilot.press("enter")
            await shows(app, "Saved ", read=told)
            assert (sandbox.folder / "benchmark.md").read_text() == app.clipboard
            await pilot.press("d")
            await shows(app, "Remove run 1")
            await pilot.press("y")
            await shows(app, " 1 of 1")
    assert [run.id for run in history.every_run()[0]] == [2]
