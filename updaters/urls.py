"""Hides the passwords, tokens and signatures in URLs, wherever text is shown or stored."""

import re

HIDDEN = "***"
# A pathlib.Path drops one of a URL's slashes.
_URL_IN_TEXT = re.compile(r"""(?<=\w\w:)[/\\][^\s'"]*[^\s'".,:;)]""")
# A colon before a number and a slash begins a port. A password may hold any character.
_PASSWORD = re.compile(r"^/*[^/:@]*:(?!\d+/)(.*)@", re.DOTALL)
_TOKEN = re.compile(r"^/*([^/:@]{20,})@")  # in the place of a user's name, which is shorter
_QUERY = re.compile(r"\?(.*=.*)", re.DOTALL)


def secrets_in(url: str) -> list[str]:
    """Of each URL in a chain such as "zip://a::s3://b"."""
    return [secret for part in url.split("://")[1:] for secret in _secrets(part)]


def _secrets(address: str) -> list[str]:
    found = (pattern.search(address) for pattern in (_QUERY, _PASSWORD, _TOKEN))
    return [match[1] for match in found if match and match[1]]


def _hidden(address: str) -> str:
    for pattern in (_QUERY, _PASSWORD, _TOKEN):
        if match := pattern.search(address):
            address = address[: match.start(1)] + HIDDEN + address[match.end(1) :]
    return address


def without_secrets(text: str) -> str:
    """For any text. A URL in it ends at a space or a quote."""
    return _URL_IN_TEXT.sub(lambda match: shown(f"://{match[0]}").removeprefix("://"), text)


def shown(url: str) -> str:
    """For text that is one URL."""
    scheme, *addresses = url.split("://")
    return "://".join([scheme, *map(_hidden, addresses)])


class Url(str):
    """A URL that still works, but keeps its secrets out of a repr."""

    def __repr__(self) -> str:
        return repr(shown(self))
