"""Logs in to the mock site with E2B's desktop SDK."""

import io
import os

import httpx
from e2b_desktop import Sandbox
from PIL import Image


def wait_for(words, command="xdotool getactivewindow getwindowname"):
    desktop.commands.run(f"until {command} | grep '{words}'; do sleep 2; done", timeout=600)


def visit(port, path):
    """As anyone who knows the sandbox's id."""
    return httpx.get(os.environ["E2B_API_URL"] + path, headers={"Host": desktop.get_host(port)}, timeout=600)


with Sandbox.create(resolution=(1100, 700), timeout=3600) as desktop:
    wait_for("current 1100 x 700", "xrandr")
    assert desktop.get_screen_size() == (1100, 700)
    desktop.open("https://site.test/account")
    wait_for("Log in")
    desktop.left_click(500, 400)
    assert desktop.get_cursor_position() == (500, 400)
    desktop.write("linus")
    desktop.press("enter")
    wait_for("Welcome linus")
    assert "Welcome linus" in desktop.get_window_title(desktop.get_current_window_id())
    picture = Image.open(io.BytesIO(desktop.screenshot()))
    assert picture.size == (1100, 700)
    assert picture.convert("RGB").getpixel((550, 600)) == (255, 255, 255)

    # The sandbox's ports are public, and yet none leads to its browser or its screen until the program says so.
    listening = desktop.commands.run("netstat -tln | awk '/LISTEN/ { sub(/.*:/, \"\", $4); print $4 }'").stdout.split()
    assert "49999" in listening
    for port in listening:
        assert visit(port, "/json/version").status_code in (401, 403), port
    desktop.stream.start(require_auth=True)
    assert "noVNC" in visit(6080, "/vnc.html").text
    desktop.stream.stop()
