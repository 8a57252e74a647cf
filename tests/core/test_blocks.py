import html
import re

from markdown_it import MarkdownIt

from dflash_forge.core.blocks import Listing, ShellCommand, to_markdown


def test_a_command_or_a_listing_cannot_close_its_fence():
    text = "echo '\n```\n<b>'"
    rendered = MarkdownIt().render(to_markdown([ShellCommand(text), Listing([["````"], ["<i>"]])]))
    shown = re.findall(r"<code[^>]*>(.*?)\n</code>", rendered, re.S)
    assert list(map(html.unescape, shown)) == [text, "````\n<i>"]
