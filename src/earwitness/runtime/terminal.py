"""Keep the control characters in ids, names and paths from acting on a terminal."""

import re
from collections.abc import Iterable
from typing import Any, TextIO

# Control characters but for the tab and the line feed, marks that reorder or break a line, and undecodable bytes.
_ACTIVE = "\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_TEXT, _IN_LINE = re.compile(f"[{_ACTIVE}]"), re.compile(f"[\t\n{_ACTIVE}]")


def printable(text: str, one_line: bool = False) -> str:
    r"""Write out each control character, as in `\x1b`. Tabs and line feeds stay, unless the text is `one_line`."""
    return (_IN_LINE if one_line else _IN_TEXT).sub(lambda found: ascii(found[0])[1:-1], text)


class PrintableOutput:
    """This stands in for a text stream, and passes whatever is written to it through `printable`."""

    def __init__(self, output: TextIO) -> None:
        self._output = output

    def write(self, text: str) -> int:
        self._output.write(printable(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self._output.writelines(map(printable, lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._output, name)
