"""Takes out of a GIF the comments, which older releases of Pillow join in quadratic time."""

SIGNATURES = (b"GIF87a", b"GIF89a")
_EXTENSION, _COMMENT, _IMAGE, _HAS_PALETTE = ord("!"), b"!\xfe", ord(","), 0x80


def without_comments(gif: bytes) -> bytes:
    """Return the file without the comments before its first frame."""
    flags = int.from_bytes(gif[10:11])
    kept, start, at = [], 0, 13 + (6 << (flags & 7) if flags & _HAS_PALETTE else 0)
    while at < len(gif) and gif[at] != _IMAGE:
        end = at + 1  # Pillow passes over stray bytes too
        if gif[at] == _EXTENSION:
            end += 1
            while end < len(gif) and gif[end]:
                end += 1 + gif[end]
            end += 1
        if gif.startswith(_COMMENT, at):
            kept.append(gif[start:at])
            start = end
        at = end
    return b"".join([*kept, gif[start:]])
