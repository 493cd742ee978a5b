"""Reading what the console shows."""

import asyncio
import html
import re


def screen_text(app):
    """From a screenshot, so it holds only what is really drawn. One line per row."""
    rows = {}
    for y, text in re.findall(r'<text [^>]* y="([\d.]+)"[^>]*>([^<]*)</text>', app.export_screenshot()):
        rows[y] = rows.get(y, "") + html.unescape(text).replace("\xa0", " ").rstrip("\n")
    return "\n".join(rows.values())


async def shows(app, pattern, timeout_s=90):
    for _ in range(timeout_s * 5):
        if match := re.search(pattern, screen_text(app)):
            return match
        await asyncio.sleep(0.2)
    raise AssertionError(f"{pattern!r} never appeared on:\n{screen_text(app)}")
