"""Builds what git does not hold: the notebooks with their outputs, a reference page for each module, and formulas."""

import base64
import html
import re
import tempfile
from pathlib import Path

import nbclient
import nbformat
from latex2mathml.converter import convert
from mkdocs.structure.files import File

import jaxml

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
CORE = "Fit, Metric, Status, Spectrum, Bound, State, TooLargeError, save, load, cache_compilations"
MODULES = [
    *(f"jaxml.{name}" for name in ("adapt", "rvml", "maurer", "learn", "evaluate", "losses", "sampling", "kernels")),
    *(f"jaxml.{name}" for name in ("distances", "regularizers", "virtual_points", "landmarks")),
    *(f"jaxml.baselines.{name}" for name in jaxml.baselines.__all__),
    *(f"jaxml.{name}" for name in ("sklearn", "plot", "datasets", "typing")),
]


def on_config(config):
    (reference,) = (section["Reference"] for section in config.nav if "Reference" in section)
    reference.append({"Modules": [{name: f"reference/{name}.md"} for name in ("jaxml", *MODULES)]})


def _notebook_files(path, config):
    """Runs the notebook. It must draw something."""
    with tempfile.TemporaryDirectory() as folder:
        notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=folder, timeout=600, coalesce_streams=True)
    parts, pictures = [], []
    for cell in (cell for cell in notebook.cells if "setup" not in cell.metadata.get("tags", ())):
        parts.append(
            cell.source.replace("](../docs/", "](../")
            if cell.cell_type == "markdown"
            else f"```python\n{cell.source}\n```"
        )
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if "image/png" in data:
                name = f"{path.stem}-{len(pictures)}.png"
                pictures.append(
                    File.generated(config, f"notebooks/{name}", content=base64.b64decode(data["image/png"]))
                )
                parts.append(f"![The figure that the code above draws]({name})")
            elif text := output.get("text") if output.get("name") == "stdout" else data.get("text/plain"):
                parts.append(f'```{{.text title="Output"}}\n{text.rstrip()}\n```')
    if not pictures:
        raise ValueError(f"{path.name} drew no figure.")
    parts.append(f"[Download this notebook]({path.name}){{download}} to run it yourself or on Colab.")
    page = File.generated(config, f"notebooks/{path.stem}.md", content="\n\n".join(parts))
    return [page, File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)), *pictures]


def on_files(files, config):
    pages = {name: f"::: {name}" for name in MODULES} | {"jaxml": f"::: jaxml\n    options:\n      members: [{CORE}]"}
    for name, text in pages.items():
        files.append(File.generated(config, f"reference/{name}.md", content=text))
    changes = (NOTEBOOKS.parent / "CHANGELOG.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changes))
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        for file in _notebook_files(path, config):
            files.append(file)


def on_page_markdown(markdown, **_):
    """In the repository a link goes to the notebook or the changelog itself, and in the site to its page."""
    markdown = markdown.replace("](../CHANGELOG.md)", "](changelog.md)")
    return re.sub(r"\]\(\.\./(notebooks/\w+)\.ipynb\)", r"](\1.md)", markdown)


def on_page_content(content, **_):
    """Browsers draw MathML themselves, so the formulas need no script and no network."""

    def typeset(found):
        formula = convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")
        # A norm's opening bars would grow to the height of the whole formula, and its closing bars would not.
        return re.sub(r"<mo[^>]*>&#x02016;", '<mo stretchy="false" lspace="0" rspace="0">&#x02016;', formula)

    return re.sub(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', typeset, content, flags=re.DOTALL)
