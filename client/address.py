"""A broker's address as people write it: `[tcp://][USER:PASSWORD@]HOST:PORT[/VHOST]`."""

from dataclasses import dataclass
from urllib.parse import unquote


@dataclass(frozen=True, slots=True)
class Address:
    endpoint: str  # It holds no password, so that errors and logs may show it.
    user: str | None = None
    password: str | None = None
    vhost: str | None = None


def parse_address(text: str) -> Address:
    scheme, _, rest = (text if "://" in text else f"tcp://{text}").partition("://")
    if scheme == "ipc":
        return Address(text)
    # The last "@" ends the login, so a password may hold any character but "%" as it is.
    login, _, place = rest.rpartition("@")
    host, _, vhost = place.partition("/")
    user, colon, password = login.partition(":")
    return Address(
        f"{scheme}://{host}",
        unquote(user) if login else None,
        unquote(password) if colon else None,
        unquote(vhost) or None,
    )
