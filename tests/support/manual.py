"""Reads the examples in the manual, and compares what they print with what it shows."""

import re


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def sessions(page):
    """Each command in the page's console blocks, with the output that is shown for it."""
    text = "".join(blocks(page, "console"))
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)


def is_shown(output, shown):
    """Whether the output is what the manual shows, where "..." stands for any text."""
    return re.fullmatch(".*".join(map(re.escape, shown.split("..."))), output, re.DOTALL)
