"""Self-contained HTML pages, with a content security policy that blocks network access."""

import base64
from html import escape

STATIC_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
VIEWER_POLICY = (
    "default-src 'none'; img-src data: blob:; connect-src data: blob:; "
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)
STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; margin: 2em auto; max-width: 84em; padding: 0 1em; background: white }
h2 { font-size: 1.1em; margin-top: 1.8em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid #ddd; padding: 0.3em 1.6em 0.3em 0; text-align: left }
img { max-width: 100%; vertical-align: top }
iframe { width: 100%; height: 65vh; border: 1px solid #ddd }
figure { display: inline-block; margin: 0 1em 1em 0; width: 400px; max-width: 100%; vertical-align: top }
.scale { position: sticky; top: 0; background: white; padding: 0.5em 0 }
.scale span { display: inline-block; width: 16em; height: 0.9em; margin: 0 0.5em }
"""


def format_html_page(title: str, parts: list[str], *, policy: str = STATIC_POLICY) -> str:
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{STYLE}</style>
<h1>{escape(title)}</h1>
""" + "\n".join(parts)


def format_image_tag(content: bytes, subtype: str, label: str) -> str:
    return f'<img alt="{escape(label)}" src="data:image/{subtype};base64,{base64.b64encode(content).decode()}">'
