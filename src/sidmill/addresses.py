"""Passwords, tokens and signatures in addresses: hiding them, and taking them from the environment."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "***"

# `$NAME` is a whole part of the address, so neither the password pa$SWORD nor OData's `$format` is a variable.
VARIABLE = re.compile(r"(?<=[:/?&=@])\$([A-Z_][A-Z0-9_]*)(?=$|[:/?&@.])")

_SCHEME = r"(?<![\w+])[A-Za-z][\w+]{1,20}://?"  # one slash is what pathlib leaves of two
_LINKS = re.compile(r"(::(?=[A-Za-z][\w+]+:/))")  # of a chain, such as zip://items.csv::https://host/all.zip
# A password may hold a bare "/" or "?". A colon that only digits follow starts a port.
_LOGIN = re.compile(rf"({_SCHEME})([^/?]*|[^/:?@\[]*:(?!\d+[/?]|[:/])[^@]*)@")
_SECRET_NAME = re.compile(r"(?i)sig|token|secret|pass|pwd|auth|cred|hmac|jwt|session|ticket|(key|hash|^code|^pw)(=|$)")
_RANDOM = re.compile(r"(?=[A-Za-z_+/-]*\d)(?=[\d_+/-]*[A-Za-z])[\w+/-]*[A-Za-z\d]{16}")


def redacted(address: str) -> str:
    """`address` without its login, and without its query if that holds a secret.

    The whole query goes, because its dates change with each signature, and the same file must keep the same name.
    """
    for secret in _secrets(address):
        address = address.replace(f"/{secret}@", f"/{HIDDEN}@").replace(f"?{secret}", f"?{HIDDEN}")
    return address


def redacted_text(text: str, address: str = "") -> str:
    """`text` with each address in it redacted. A library may print a mere part of `address`, so name that too."""
    full = VARIABLE.sub(lambda found: os.environ.get(found[1], found[0]), address)
    secrets = [*_secrets(full), *(os.environ.get(name, "") for name in VARIABLE.findall(address))]
    parts = {*secrets, *(part for secret in secrets for part in re.split(r"[:&=/@]", secret) if len(part) > 3)}
    parts |= {secret.partition(":")[2] for secret in secrets}  # a password, however short
    forms = {form for part in parts if part for form in (part, unquote(part), quote(part, safe=""))}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, HIDDEN)
    return re.sub(rf"""{_SCHEME}\S*[^\s.,:;'")]""", lambda found: redacted(found[0]), text)


def redacted_values(values: Any) -> Any:
    """Nested params, with each address among them redacted."""
    if isinstance(values, Mapping):
        return {key: redacted_values(value) for key, value in values.items()}
    if isinstance(values, list | tuple):
        return type(values)(map(redacted_values, values))
    return redacted(values) if isinstance(values, str) else values


def expanded(address: str) -> str:
    """`address` with the value of each `$NAME`. An unset one raises `KeyError`. Never give it a cell of a table."""

    def value(found: re.Match[str]) -> str:
        in_login = re.search(r"(?i)https?://[^/?]*$", address[: found.start()]) and re.match(
            r"[^/?]*@", address[found.end() :]
        )
        return quote(os.environ[found[1]], safe="") if in_login else os.environ[found[1]]

    return VARIABLE.sub(value, address)


def _secrets(address: str) -> list[str]:
    """The logins and queries of `address` that hold a secret. A `$NAME` is none."""
    found = []
    for link in _LINKS.split(address)[::2]:
        if not re.match(_SCHEME, link):
            continue
        if login := _LOGIN.match(link):
            scheme, (user, colon, password), link = login[1].lower(), login[2].partition(":"), link[login.end() :]
            # A lone name is a token on the web, but a container in abfs://. github:// takes owner:repository@commit.
            alone = user if scheme.startswith("http") else ""
            secret = password if colon else alone
            if scheme != "github://" and (_is_literal(secret) or (_is_literal(alone) and _RANDOM.match(alone))):
                found.append(login[2])
        query = link.partition("?")[2]
        for pair in re.split("[&;]", query):
            name, equals, value = unquote(pair).partition("=")
            value = value if equals else name
            if _is_literal(value) and ((equals and _SECRET_NAME.search(name)) or _RANDOM.match(value)):
                found.append(query)
                break
    return found


def _is_literal(value: str) -> bool:
    return value not in ("", HIDDEN) and not VARIABLE.fullmatch(f"={value}", 1)
