"""The certificates that the TLS listeners use, and when they expire."""

from datetime import datetime
from pathlib import Path

from cryptography.x509 import load_pem_x509_certificates

from keepwhile.actors.host.settings import Settings


def expiries(settings: Settings) -> dict[str, datetime]:
    """For each file, when the first of its certificates expires. Raises OSError or ValueError."""
    if not any(
        (settings.amqps_port, settings.mqtts_port, settings.stomps_port, settings.https_port)
    ):
        return {}
    files = [settings.tls_cert_file]
    if settings.tls_client_certificates != "off":
        files.append(settings.tls_ca_file)
    return {file: _earliest(Path(file).read_bytes()) for file in files}


def _earliest(pem: bytes) -> datetime:
    return min(each.not_valid_after_utc for each in load_pem_x509_certificates(pem))
