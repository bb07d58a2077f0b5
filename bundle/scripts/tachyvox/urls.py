"""A URL's user, password and query can each be a secret."""

import re

URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*://)(?P<rest>\S*)", re.IGNORECASE)


def without_credentials(text: str) -> str:
    """`text` as it may be shown or stored."""
    return URL.sub(_public_part, text)


def _public_part(url: re.Match) -> str:
    scheme, rest = url["scheme"], url["rest"]
    if re.match(r"[^/]*@|[^/:\[]*:(?!\d*(/|$)).*@", rest):  # the second: a password with a slash that is not escaped
        rest = rest.partition("@")[2]
        rest = re.sub(r"^[^/]*@", "", rest)
    return scheme + re.split(r"[?#]", rest)[0]
