"""Takes passwords, tokens and signatures out of URLs, before they are shown or stored.

They are dropped and not masked, together with the parameters that a signer adds. So a URL has one
name however it is signed, while URLs that differ in any other parameter keep different names.
"""

import re
from urllib.parse import quote, unquote

_USER = r"""[^\s/?#:@\[\]"'<>,]*"""
_NO_PORT = r"(?!\d*[/?#\s\"'<>,)])"
_FORMS_OF_USER_INFO = (
    rf'{_USER}:{_NO_PORT}[^\s/?#@"<>]*[/?#][^\s@"<>]{{0,255}}',  # a password with a slash
    rf'{_USER}(?:@{_USER})?(?::[^\s/?#"<>]*)?',  # the user may be an address of mail
    rf'{_USER}:{_NO_PORT}[^/?#@"<>\n]{{1,128}}',  # a password with a space
)
_USER_INFO = re.compile(
    rf"(?P<scheme>\b(?!zip:|tar:)[a-z][a-z0-9+.-]{{1,31}})://"
    rf"(?P<user>{'|'.join(_FORMS_OF_USER_INFO)})@",
    re.IGNORECASE,
)
_QUERY = re.compile(r"[?#].*", re.DOTALL)
_QUERY_IN_TEXT = re.compile(r"""[?#][^\s"<>]*[^\s"<>:,.;')\]]""")
_PARAMETER = re.compile(r"([?&#])([^?&#=]*)(=?)([^?&#]*)")
_MAX_NESTING = 3

# These patterns match a parameter's name in lower case, with only its letters and digits.
_SECRET = re.compile(
    r".*(signature|token|password|passwd|passphrase|secret|credentials?|authorization|hmac|jwt"
    r"|(api|access|auth|secret|private|account|subscription|session|license|app|rl)key)"
    r"|(amp|tempurl|api)?sig|auth|pwd?|sas|hdnt[sl]|verify|sessionid"
)
# These name files as often as they give access. Each has the length from which it is a secret.
_DOUBTFUL = {"key": 5, "pass": 5, "sign": 8, "ticket": 16, "session": 16, "code": 24, "s": 24}
_NUMBER_OR_FILE = re.compile(r"\d{1,12}(/.*)?|.*\.[a-z][a-z0-9]{1,6}(/.*)?", re.IGNORECASE)
_JSON_WEB_TOKEN = re.compile(r"eyJ[\w-]+\.eyJ")
_EXPIRY = re.compile(r"expires?|expiry|expiration|exp|ex|oe")
_DIGEST = re.compile(r"md5|hash|hm|oh")  # with an expiry, it is a signature
# What AWS, Google, Azure, Alibaba, Tencent, Swift and CDNs put beside a signature.
_OF_THE_SIGNER = re.compile(
    rf"{_EXPIRY.pattern}|(amp)?x(amz|goog|oss|tos)(?!meta|process).*|.*access(key)?id"
    r"|keypairid|keyname|policy|nonce|tempurl.*|q(sign.*|ak|keytime|.*list)|is|nc(ohc|gid|oc)"
    r"|s(v|s|rt|p|e|t|pr|r|i|ip|dd|es|cid|[au]oid|k(oid|tid|t|e|s|v))"
)


def redacted(name: str) -> str:
    """Return a URL without its secrets. A path is returned as it is."""
    return _without_secrets(name, _QUERY) if "://" in name else name


def redacted_text(text: str) -> str:
    """Return a message in which no URL has secrets."""
    return _without_secrets(text, _QUERY_IN_TEXT) if "://" in text else text


def without_queries(text: str) -> str:
    """Return another library's message with no query at all, since it may quote any redirect."""
    return _QUERY_IN_TEXT.sub("", redacted_text(text))


def has_password(url: str) -> bool:
    return _USER_INFO.sub(_user_only, url) != url


def is_signed(url: str) -> bool:
    """Return whether a URL's query holds a secret."""
    return redacted(url) != _USER_INFO.sub(_user_only, url)


def _without_secrets(text: str, queries: re.Pattern[str], depth: int = 0) -> str:
    text = _USER_INFO.sub(_user_only, text)
    return queries.sub(lambda query: _public_query(query[0], depth), text)


def _user_only(match: re.Match[str]) -> str:
    """Keep the user, who may name a home or a container. On the web, it is often a token."""
    scheme = match["scheme"]
    user = match["user"].partition(":")[0]
    if scheme.lower().endswith(("http", "https")) or not user:
        return f"{scheme}://"
    return f"{scheme}://{user}@"


def _public_query(query: str, depth: int) -> str:
    """Return a query and fragment without their secrets. `query` begins with `?` or `#`."""
    parameters = _PARAMETER.findall(query)
    words = [re.sub("[^a-z0-9]", "", unquote(name).lower()) for _, name, _, _ in parameters]
    expires = any(map(_EXPIRY.fullmatch, words))
    are_secret = [
        bool(value) and _is_secret(word, value, expires)
        for word, (*_, value) in zip(words, parameters, strict=True)
    ]
    has_secret = any(are_secret)
    public = []
    opening = ""  # a `?` or `#` that the next public parameter must take over
    for (mark, name, equals, value), word, is_secret in zip(
        parameters, words, are_secret, strict=True
    ):
        if mark != "&":
            opening = mark
        if is_secret or (has_secret and _OF_THE_SIGNER.fullmatch(word)):
            continue
        public.append((opening or mark) + name + equals + _public_value(value, depth))
        opening = ""
    return "".join(public)


def _is_secret(word: str, value: str, expires: bool) -> bool:
    if word in _DOUBTFUL:
        return len(value) >= _DOUBTFUL[word] and not _NUMBER_OR_FILE.fullmatch(unquote(value))
    if expires and _DIGEST.fullmatch(word):
        return True
    return bool(_SECRET.fullmatch(word) or _JSON_WEB_TOKEN.match(value))


def _public_value(value: str, depth: int) -> str:
    """Return a parameter's value, which for a proxy of images is another URL."""
    if "%" not in value or depth >= _MAX_NESTING:
        return value
    inner = unquote(value)
    if "://" not in inner:
        return value
    public = _without_secrets(inner, _QUERY, depth + 1)
    return value if public == inner else quote(public, safe="", errors="surrogateescape")
