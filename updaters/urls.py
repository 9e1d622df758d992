"""Hides the passwords, tokens and signatures in URLs, wherever text is shown or stored."""

import re

HIDDEN = "***"
# A pathlib.Path drops one of a URL's slashes.
_URL_IN_TEXT = re.compile(r"""\b\w[\w+]{1,20}:[/\\](?:[^\s"]*@)?[^\s'"]*[^\s'".,:;)]""")
_SCHEME = re.compile(r"(\w[\w+]{1,20}:(?://|[/\\](?!/)))")
# A colon before a number and a slash begins a port. A password may hold any character.
_PASSWORD = re.compile(r"^[^/:]*:(?!\d+/)(.*)@", re.DOTALL)
# Elsewhere than on the web, "?" may be part of a name, and a short word before "@" is a user's name.
_ON_THE_WEB = re.compile(r"\?(.+)", re.DOTALL), _PASSWORD, re.compile(r"^([^/:]+)@")
_ELSEWHERE = re.compile(r"\?(.*=.*)", re.DOTALL), _PASSWORD, re.compile(r"^([^/:]{20,})@")


def _hidden(url: str) -> tuple[str, list[str]]:
    """The URL with its secrets hidden, and those secrets. It may be a chain, as in "zip://a::s3://b"."""
    parts, secrets = [], []
    for link in re.split(r"::(?=\w+:[:/])", url):
        *scheme, address = _SCHEME.split(link, maxsplit=1)
        is_web = "".join(scheme).lower().startswith("http")
        for pattern in () if not scheme else _ON_THE_WEB if is_web else _ELSEWHERE:
            if (match := pattern.search(address)) and match[1]:
                secrets.append(match[1])
                address = address[: match.start(1)] + HIDDEN + address[match.end(1) :]
        parts.append("".join(scheme) + address)
    return "::".join(parts), secrets


def secrets_in(url: str) -> list[str]:
    return _hidden(url)[1]


def shown(url: str) -> str:
    """One URL, with its secrets hidden."""
    return _hidden(url)[0]


def without_secrets(text: str) -> str:
    """Any text, with the secrets of its URLs hidden. A URL ends at a space or a quote."""
    return _URL_IN_TEXT.sub(lambda match: shown(match[0]), text)


class Url(str):
    """A URL that still works, but keeps its secrets out of a repr."""

    def __repr__(self) -> str:
        return repr(shown(self))
