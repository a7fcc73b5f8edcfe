"""Making a user's record, from a request or from a definitions file."""

from keepwhile.actors.model import passwords
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.http import shapes

# RabbitMQ assumes this of a hash whose algorithm is not named.
DEFAULT_ALGORITHM = "rabbit_password_hashing_sha256"
TAGS = ("administrator", "monitoring", "policymaker", "management", "impersonator")


def user_tags(given: str | list[str]) -> tuple[str, ...]:
    """Our own tags count in any letter case. Others are kept as they were written."""
    return tuple(tag.lower() if tag.lower() in TAGS else tag for tag in shapes.split_tags(given))


def check_one_secret(password: str | None, password_hash: str | None) -> None:
    if password and password_hash:
        raise Refused(Code.INVALID, "give 'password' or 'password_hash', not both")


def checked_hash(password_hash: str, algorithm: str | None) -> tuple[str, str]:
    """Returns a hash that came from elsewhere, with its algorithm's full name."""
    name = (algorithm or DEFAULT_ALGORITHM).lower()
    known = [each for each in passwords.ALGORITHMS if name in (each, each.rpartition("_")[2])]
    if not known:
        choices = ", ".join(passwords.ALGORITHMS)
        raise Refused(Code.INVALID, f"unknown hashing algorithm '{algorithm}'; known: {choices}")
    if not passwords.is_well_formed(password_hash, known[0]):
        form = "Mosquitto's $6$ or $7$" if known[0] == passwords.MOSQUITTO else "base 64"
        raise Refused(Code.INVALID, f"'password_hash' is not {form}")
    return password_hash, known[0]
