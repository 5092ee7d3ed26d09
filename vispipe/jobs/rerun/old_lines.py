"""Takes the secrets out of the manifests of releases 0.1 and 0.2, which stored URLs whole."""

import json
import re
from collections.abc import Container

import msgspec

from vispipe.base.redaction import redacted, without_queries
from vispipe.jobs.storage.layout import Line
from vispipe.sources import containers
from vispipe.sources.data_sets import kept
from vispipe.sources.remote import urls

_UP_TO_LAST_PARAMETER = re.compile(r".*[?&][\w.%-]+=[^/]*", re.DOTALL)


def without_secrets(text: bytes, line: Line, files: Container[str]) -> tuple[bytes, Line]:
    """Return a line as it is written today. `files` has the job's containers, as they are given."""
    if b"://" not in text:
        return text, line
    stored = json.loads(text)
    public = stored | {"source": _source(line.source, files)}
    if line.error and "://" in line.error:
        public["error"] = without_queries(line.error)
    if line.columns:
        public["columns"] = kept.without_secrets(line.columns)
    if public == stored:
        return text, line
    return json.dumps(public).encode() + b"\n", msgspec.convert(public, Line)


def _source(source: str, files: Container[str]) -> str:
    """Return an input's name. That of a member follows its archive's query, after a slash."""
    if not (urls.is_web(source) and "?" in source and containers.is_container(source)):
        return redacted(source)
    ends = [match.start() for match in re.finditer("/|$", source)]
    end = next((end for end in ends if source[:end] in files), None)
    if end is None:  # it has been signed again
        match = _UP_TO_LAST_PARAMETER.match(source)
        end = match.end() if match else len(source)
    return redacted(source[:end]) + source[end:]
