"""The key that clients must show."""

import base64
import hmac
import os
from contextlib import suppress

VARIABLE = "VISPIPE_API_KEY"


class Key:
    """The one in the environment, without the newline in which a secret's file often ends."""

    def __init__(self) -> None:
        self._text = os.environ.get(VARIABLE, "").strip()
        self._secret = os.fsencode(self._text)
        self.is_set = bool(self._secret)

    def opens(self, authorization: bytes, is_page: bool) -> bool:
        """A browser cannot send a bearer token for a page, so it may give the key as a password."""
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() == b"bearer":
            return hmac.compare_digest(token.strip(), self._secret)
        if scheme.lower() == b"basic" and is_page:
            with suppress(ValueError):
                password = base64.b64decode(token).partition(b":")[2]
                return hmac.compare_digest(password, self._secret)
        return False

    def hidden_in(self, text: str) -> str:
        return text.replace(self._text, "[key]") if self.is_set else text
