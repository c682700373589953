"""Remake the tutorial's pictures and printed outputs from its own code: `python docs/pictures.py`.

The page's `python` blocks run in order. An image link straight after a block is given the current
figure, and a `text` block there is given what the block printed.
"""

import re
from contextlib import chdir
from functools import partial
from io import BytesIO, StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import matplotlib.pyplot as plt
from PIL import Image

PAGE = Path(__file__).resolve().with_name("tutorial.md")
BLOCK = re.compile(
    r"^(?P<block>```python\n(?P<code>.*?)^```\n)"
    r"(?:\n(?P<output>```text\n.*?^```\n)|\n!\[[^\]]*\]\((?P<image>[^)]+)\))?",
    re.MULTILINE | re.DOTALL,
)


def save_figure(path: Path) -> None:
    """Save the current figure with a palette, which makes the file far smaller."""
    plt.savefig(buffer := BytesIO(), dpi=110)
    plt.close("all")
    Image.open(buffer).convert("RGB").quantize(256).save(path, optimize=True)


def refreshed(match: re.Match[str], names: dict[str, Any]) -> str:
    """Run one block among `names`, and return its part of the page."""
    # Redirecting stdout would catch the progress bars too.
    names["print"] = partial(print, file=(printed := StringIO()))
    exec(match["code"], names)
    if match["image"]:
        save_figure(PAGE.parent / match["image"])
    if not match["output"]:
        return match[0]
    lines = "\n".join(line.rstrip() for line in printed.getvalue().splitlines())
    return f"{match['block']}\n```text\n{lines}\n```\n"


def main() -> None:
    plt.switch_backend("agg")
    # In an empty folder, as stores left from an earlier time would answer the calls.
    with TemporaryDirectory() as folder, chdir(folder):
        page = BLOCK.sub(
            partial(refreshed, names={"__name__": "__main__"}), PAGE.read_text("utf-8")
        )
    PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
