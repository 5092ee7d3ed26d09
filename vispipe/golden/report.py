"""One self-contained HTML page about a failed check, with the worst input first."""

import base64
import html
import io
from contextlib import suppress
from pathlib import Path
from string import Template

from PIL import Image

from vispipe.base import dtypes
from vispipe.base.dtypes import Array
from vispipe.golden import heat, store
from vispipe.golden.check import CheckResult
from vispipe.golden.index import spec_text
from vispipe.tools.drawing import paint
from vispipe.tools.drawing.layout import Layout
from vispipe.tools.drawing.values import number, shown_range

FOLDER = "vispipe-reports"
MAX_PICTURED = 50
MAX_LISTED = 1000
_SIDE = 384
_PNG_BYTES = 48 << 10  # a photograph that needs more is stored as a JPEG


def default_path(root: Path, name: str) -> Path:
    return root / FOLDER / f"{store.safe_name(name)}.html"


def discard(path: Path) -> None:
    """Remove the report of a failure that has since been mended."""
    with suppress(OSError):
        path.unlink()


def write(path: Path, outcome: CheckResult) -> str:
    """Write the report, and return a line for the user that says where it is or why it is not."""
    text = _page(outcome)
    try:
        if path.parent.name == FOLDER and not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (path.parent / ".gitignore").write_text("*\n")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", errors="backslashreplace")
    except OSError as error:
        return f"Cannot write the report {path}: {error.strerror}"
    return f"Report: {path}"


def _page(outcome: CheckResult) -> str:
    sections = []
    failures = outcome.failures
    if changes := outcome.config_changes:
        sections.append(f"<section><h2>The config changed</h2>{_list(changes)}</section>")
    for rank, change in enumerate(failures[:MAX_LISTED]):
        causes = "".join(f'<span class="cause">{html.escape(c)}</span>' for c in change.causes)
        header = f"<header><h2>{html.escape(change.name)}</h2>{causes}</header>"
        figures = _figures(change.name, outcome) if rank < MAX_PICTURED else ""
        sections.append(f'<section class="input">{header}{_list(change.lines)}{figures}</section>')
    if len(failures) > MAX_LISTED:
        sections.append(f"<p>And {len(failures) - MAX_LISTED:,} more.</p>")
    pictured = f" The first {MAX_PICTURED} have pictures." if len(failures) > MAX_PICTURED else ""
    return Template(Path(__file__).with_suffix(".html").read_text("utf-8")).substitute(
        headline=html.escape(outcome.headline),
        folder=html.escape(str(outcome.folder)),
        about=f"on {outcome.subject.pipe.device}, {outcome.tolerance}. Worst first.{pictured}",
        ramp=", ".join(f"rgb{colour}" for colour in heat.RAMP),
        nan=f"rgb{paint.NAN}",
        sections="\n".join(sections),
    )


def _list(lines: list[str]) -> str:
    return "<ul>" + "".join(f"<li>{html.escape(line)}</li>" for line in lines) + "</ul>"


def _figures(name: str, outcome: CheckResult) -> str:
    """Draw an input's main output, which is run again so that a check need not keep it."""
    entry = outcome.images.get(name)
    subject = outcome.subject
    main = subject.plan.config.output.name
    seen = subject.observe(name) if name in subject.items else None
    expected = _main(store.expected(outcome.folder, entry), main) if entry else None
    actual = _main(seen.outputs, main) if seen else None
    layout = subject.layout(seen) if seen and actual is not None else None
    span = shown_range(*(array for array in (expected, actual) if array is not None))

    def figure(title: str, array: Array | None, absence: str) -> str:
        if array is None:
            return _absent(title, absence)
        fits = actual is not None and array.shape == actual.shape
        array_layout = layout if layout and fits else Layout.guess(array.shape)
        panes = array_layout.panes(array)
        return _figure(title, paint.picture(panes, span, _SIDE), spec_text(array))

    absence = "The set holds only a digest" if entry else "Not recorded"
    figures = figure("Expected", expected, absence)
    figures += figure("Actual", actual, "It fails" if seen else "Not among the inputs")
    if expected is None or actual is None or layout is None:
        figures += _absent("Difference", "Nothing to compare")
    elif spec_text(expected) != spec_text(actual):
        figures += _absent("Difference", "The type or the shape differs")
    else:
        image, largest = heat.heat_map(expected, actual, layout, span, _SIDE)
        scale = f'&gt; 0<span class="ramp"></span>{number(largest)}' if largest else ""
        is_same = not dtypes.differing(expected, actual).any()
        figures += _figure("Difference", image, "none" if is_same else scale)
    return f'<div class="figures">{figures}</div>'


def _main(outputs: dict[str, Array], name: str) -> Array | None:
    """Return the output of this name or, if it has been renamed, the largest."""
    return outputs.get(name, max(outputs.values(), key=lambda array: array.size, default=None))


def _figure(title: str, image: Image.Image, caption: str) -> str:
    heading = f"<figcaption><b>{title}</b><span>{caption}</span></figcaption>"
    return f'<figure>{heading}<img alt="{title}" src="{_data_url(image)}"></figure>'


def _absent(title: str, reason: str) -> str:
    return f'<figure><figcaption><b>{title}</b></figcaption><p class="absent">{reason}</p></figure>'


def _data_url(image: Image.Image) -> str:
    kind = "png"
    data = io.BytesIO()
    image.save(data, kind)
    if data.tell() > _PNG_BYTES:
        kind = "jpeg"
        data = io.BytesIO()
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        flat.save(data, kind, quality=85, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"
