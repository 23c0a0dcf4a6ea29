"""Table formatting for a terminal, Markdown, CSV, LaTeX and HTML, with all cell contents escaped."""

import html
import re

from h3dnet.reporting.tables import Table

LATEX_COMMANDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
LATEX_ESCAPES = {char: rf"\text{name}{{}}" for char, name in LATEX_COMMANDS.items()}
LATEX_ESCAPES |= {char: f"\\{char}" for char in "&%$#_{}"}
LATEX_ESCAPES |= {"[": "{[}", "*": "{*}"}  # After a line break, LaTeX would parse [ or * as an argument.
FORMULA_START = r'(?=[\s"]*[=+\-@])'
JOINERS = "\u200c\u200d"
"""Zero-width joiners are part of the spelling of Persian and Indic names."""


def _sanitise_text(text: str) -> str:
    return "".join(char if char.isprintable() or char in JOINERS else " " for char in text)


def to_terminal(table: Table) -> str:
    rows = [list(map(_sanitise_text, row)) for row in table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([table.title, *("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]) + "\n"


def to_markdown(table: Table) -> str:
    special = re.compile(r"[\\`*_\[\]<>|&~$]")
    header, *rows = ([special.sub(r"\\\g<0>", _sanitise_text(cell)) for cell in row] for row in table.rows)
    lines = ["| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([f"{table.title}:", "", *lines]) + "\n"


def encode_csv(table: Table) -> bytes:
    """Return UTF-8 with the byte order mark that Excel needs. Formula-like text is escaped with an apostrophe.

    Where the list separator is a semicolon, Excel honours the first cell's quotes alone, and splits the other cells.
    """
    lines = []
    for row in table.rows:
        first, *others = (re.sub(f"^{FORMULA_START}", "'", _sanitise_text(cell)) for cell in row)
        cells = [first, *(re.sub(f";{FORMULA_START}", ";'", cell) for cell in others)]
        # The csv module would not quote a semicolon.
        cells = ['"' + cell.replace('"', '""') + '"' if re.search('[,;"]', cell) else cell for cell in cells]
        lines.append(",".join(cells) + "\n")
    return "".join(lines).encode("utf-8-sig")


def to_latex(table: Table) -> str:
    def escape_latex(text: str) -> str:
        return _sanitise_text(text).translate(str.maketrans(LATEX_ESCAPES))

    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in table.rows)
    columns = "l" + "c" * (len(table.rows[0]) - 1)
    caption = rf"\caption{{{escape_latex(table.title)}}}"
    tabular = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join([r"\begin{table}", r"\centering", caption, *tabular, r"\end{table}"]) + "\n"


def to_html(table: Table) -> str:
    rows = (
        "<tr>" + "".join(f"<{tag}>{html.escape(_sanitise_text(cell))}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(table.rows[1:])], table.rows, strict=True)
    )
    return f"<h2>{html.escape(table.title)}</h2>\n<table>\n" + "\n".join(rows) + "\n</table>\n"
