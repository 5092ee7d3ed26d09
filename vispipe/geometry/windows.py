"""Where sliding windows lie along one side of an image."""


def window_starts(length: int, size: int, overlap: float) -> list[int]:
    """Return where windows of `size` start, as SAHI has them.

    Neighbours share `overlap` of a window. The last is shifted back inside, so it may share more.
    """
    last = max(length - size, 0)
    return [*range(0, last, size - int(overlap * size)), last]
