"""Why a request gets no answer."""

from enum import Enum


class Cause(Enum):
    """The name of each is the `code` of an error and a label of the metrics, in lower case."""

    BAD_REQUEST = 400, "The body or a parameter is not valid."
    BAD_IMAGE = 400, "An image cannot be decoded."
    UNAUTHORIZED = 401, "The key is missing or wrong."
    NOT_FOUND = 404, "There is no such route."
    WRONG_METHOD = 405, "The route takes another method."
    SLOW_BODY = 408, "The body did not arrive before the deadline."
    BODY_TOO_LARGE = 413, "The body is too large."
    TOO_MANY_IMAGES = 413, "The request has too many images."
    TOO_MANY_PIXELS = 413, "An image has too many pixels."
    REPLY_TOO_LARGE = 413, "The reply would be too large."
    COMPRESSED_BODY = 415, "The body has a Content-Encoding."
    OVERLOADED = 429, "The queue is full."
    CLIENT_GONE = 499, "The client closed its connection."  # nginx's number, which nobody receives
    INTERNAL_ERROR = 500, "The model or the server failed."
    NOT_READY = 503, "The model is not warm yet, or has been closed."
    OUT_OF_MEMORY = 503, "The device or the host has no memory for the image now."
    DEADLINE = 504, "The answer was not ready before the deadline."

    def __init__(self, status: int, meaning: str) -> None:
        self.status = status
        self.meaning = meaning
        self.code = self.name.lower()


class Refusal(Exception):
    """Ends a request. Its client reads the message, which so holds nothing of the server's."""

    def __init__(self, cause: Cause, message: str | None = None) -> None:
        self.cause = cause
        self.message = message or cause.meaning


def bad_request(message: str) -> Refusal:
    return Refusal(Cause.BAD_REQUEST, message)


def of_image(cause: Cause, index: int, message: str) -> Refusal:
    return Refusal(cause, f"image {index}: {message}")


def too_many_images(limit: int) -> Refusal:
    return Refusal(Cause.TOO_MANY_IMAGES, f"a request may have at most {limit:,} images")
