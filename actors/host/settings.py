"""Every setting, with its default. `settings_file` reads them; docs/settings.md explains them."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field

MIB = 1024 * 1024

# Port 0 switches a listener off.
Port = Annotated[int, Meta(ge=0, le=65535)]
Count = Annotated[int, Meta(ge=1)]
Size = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0)]


class StartupError(Exception):
    """A process cannot start. The text is one line that names the cause."""


def is_safe_url(url: str) -> bool:
    """Whether nobody on the network can forge what comes from there."""
    try:
        scheme, host = urlsplit(url).scheme, urlsplit(url).hostname
    except ValueError:
        return False
    is_here = host in ("localhost", "127.0.0.1", "::1")
    return bool(host) and (scheme == "https" or (scheme == "http" and is_here))


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    data_dir: str = "./keepwhile-data"
    storage: str = "sqlite"
    gateways: Count = 1
    stores: Count = 1
    cluster_name: str = "keepwhile"

    host: str = "127.0.0.1"
    amqp_port: Port = 5672
    mqtt_port: Port = 1883
    stomp_port: Port = 61613
    http_port: Port = 15672
    zmq_port: Port = 5570

    amqps_port: Port = 0
    mqtts_port: Port = 0
    stomps_port: Port = 0
    https_port: Port = 0
    tls_cert_file: str = ""
    tls_key_file: str = ""
    tls_ca_file: str = ""
    tls_client_certificates: Literal["off", "optional", "required"] = "off"
    curve_key_file: str = ""
    curve_allowed_keys: tuple[str, ...] = ()
    cluster_key_file: str = ""
    advertised_host: str = ""
    store_port: Port = 0

    default_user: str = "guest"
    default_password: str = "guest"
    loopback_users: tuple[str, ...] = ("guest",)
    anonymous_user: str = "guest"
    identify_as_rabbitmq: bool = False
    websocket_origins: tuple[str, ...] = ()
    proxy_addresses: tuple[str, ...] = ()
    proxy_listeners: tuple[str, ...] = ()

    oauth_issuer: str = ""
    oauth_jwks_url: str = ""
    oauth_key_file: str = ""
    oauth_resource_server_id: str = "rabbitmq"
    oauth_verify_audience: bool = True
    oauth_scope_prefix: str | None = None
    oauth_scope_claims: tuple[str, ...] = ()
    oauth_scope_aliases: tuple[str, ...] = ()
    oauth_user_claims: tuple[str, ...] = ()
    auth_http_url: str = ""
    auth_http_vhost_url: str = ""
    auth_http_method: Literal["post", "get"] = "post"
    auth_http_scopes: tuple[str, ...] = ()
    identity_ca_file: str = ""

    mqtt_listeners: tuple[str, ...] = ()
    mqtt_anonymous_from: Literal["loopback", "anywhere"] = "loopback"
    mqtt_unknown_users_are_anonymous: bool = False
    mqtt_drop_refused_publishes: bool = False
    mqtt_queue_qos0: bool = True
    mqtt_queue_messages_max: Count = 1_000_000
    mqtt_queue_bytes_max: Count = 256 * MIB
    mqtt_keep_alive_seconds_max: Annotated[int, Meta(ge=0, le=65535)] = 0
    mqtt_receive_maximum: Annotated[int, Meta(ge=0, le=65535)] = 0
    mqtt_sys_interval_seconds: Seconds = 10

    definitions_file: str = ""
    feature_flags: tuple[str, ...] | None = None
    default_policy: dict[str, Any] = field(default_factory=dict)
    job_intervals: dict[str, Seconds] = field(default_factory=dict)

    message_bytes_max: Count = 128 * MIB
    connections_max: Size = 0
    cache_bytes: Count = 64 * MIB
    memory_alarm_bytes: Size = 0
    disk_free_min_bytes: Size = 64 * MIB

    heartbeat_seconds: Annotated[int, Meta(ge=0, le=65535)] = 60
    login_timeout_seconds: Seconds = 10
    consumer_timeout_seconds: Annotated[float, Meta(ge=0)] = 1800
    store_timeout_seconds: Seconds = 60
    gateway_grace_seconds: Seconds = 3
    gateway_silence_seconds: Seconds = 20

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["plain", "json"] = "plain"
    audit_log: Literal["off", "changes", "all"] = "changes"
    test_clock: bool = False
