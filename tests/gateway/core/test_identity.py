"""Logins by token and by a login service, against a provider on loopback."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import jwt
import pika
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.records import Node, Vhost
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.identity.keys import PublishedKeys
from keepwhile.gateway.core.identity.provider import Provider
from keepwhile.gateway.core.identity.scopes import ScopedVisitor
from keepwhile.gateway.core.identity.service import LoginService
from keepwhile.gateway.core.identity.tokens import Tokens
from keepwhile.testing import Broker
from tests.harness.http import Api
from tests.harness.protocols import PROTOCOLS, Amqp091, Denied, Http, Letter, Login
from tests.harness.support import eventually

KEY, OTHER_KEY = (rsa.generate_private_key(65537, 2048) for _ in range(2))
OWN_TOPICS = ["configure:*/*", "write:*/*/{sub}.*", "read:*/*/{sub}.*", "tag:management"]


class MockProvider(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path == "/.well-known/openid-configuration":
            self.answer(json.dumps({"jwks_uri": f"{server.url}/keys"}))
        elif self.path == "/keys" and server.keys:
            jwk = jwt.algorithms.RSAAlgorithm.to_jwk
            keys = [jwk(key.public_key(), True) | {"kid": id} for id, key in server.keys.items()]
            self.answer(json.dumps({"keys": [{"kty": "unknown"}, *keys]}))
        else:
            self.answer("allow", 500)

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        if self.path == "/vhost":
            self.server.vhost_forms.append(form)
            verdicts = {"shut-out": "deny no entry", "puzzling": "perhaps"}
            self.answer(verdicts.get(form["username"][0], "allow"))
        elif form["username"] == ["slow"]:
            self.server.asked.set()
            self.server.released.wait(60)
        elif form["username"] == ["odd"]:
            self.answer("allowance")
        else:
            right = form["password"] == ["sé&cret"]
            self.answer("allow Management configure:*/*" if right else "deny")

    def answer(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockProvider) as server:
        server.url, server.keys = f"http://127.0.0.1:{server.server_port}", {"one": KEY}
        server.vhost_forms = []
        server.asked, server.released = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture(scope="module")
def broker(provider):
    with Broker(
        oauth_issuer=provider.url,
        auth_http_url=f"{provider.url}/user",
        auth_http_vhost_url=f"{provider.url}/vhost",
        auth_http_scopes=["write:*/*/{username}.*", "read:*/*/{username}.*"],
        login_timeout_seconds=60,
        identify_as_rabbitmq=True,
    ) as private:
        yield private


@pytest.fixture
def token(provider):
    def make(scopes=OWN_TOPICS, key=KEY, algorithm="RS256", **claims):
        usual = {"iss": provider.url, "aud": "rabbitmq", "sub": "ann", "exp": time.time() + 9000}
        usual["scope"] = " ".join(f"rabbitmq.{scope}" for scope in scopes)
        return jwt.encode(usual | claims, key, algorithm, {"kid": "one"})

    return make


def bearer(broker, token, path="/api/whoami", method="GET"):
    return broker.http(method, path, auth=False, headers={"Authorization": f"Bearer {token}"})


@pytest.mark.parametrize("protocol", [*PROTOCOLS, Http])
def test_scopes_hold_on_every_protocol(broker, token, protocol):
    for login in (Login("anybody", token()), Login("ann", "sé&cret")):
        with Amqp091(broker, login) as reader, protocol(broker, login) as client:
            reader.subscribe("ann.news")
            client.publish(Letter(b"hello", "ann.news"))
            assert reader.receive().body == b"hello"
            with pytest.raises(Denied):
                client.publish(Letter(b"forged", "bob.news"))
    for wrong in (token(key=OTHER_KEY), "guess"):
        with pytest.raises(Denied):
            protocol(broker, Login("ann", wrong))


def test_a_bad_token_is_refused_with_the_cause(broker, token):
    assert bearer(broker, token()).json["name"] == "ann"
    for bad, cause in [
        (token(exp=1), "expired"),
        (token(exp="never"), "not a number"),
        (token(nbf=time.time() + 900), "not yet valid"),
        (token(aud="other"), "Audience"),
        (token(iss="other"), "issuer"),
        (token(key=None, algorithm="none"), "no known key"),
        ("a.b.c", "not a well-formed"),
    ]:
        answer = bearer(broker, bad)
        assert answer.status == 401 and cause in answer.json["reason"]


def test_a_token_gets_nothing_from_a_user_of_the_same_name(broker, token):
    namesake = token(["tag:management", "read:elsewhere/*"], sub="guest")
    assert bearer(broker, namesake, "/api/vhosts").json == []
    assert bearer(broker, namesake, "/api/users").status == 401
    with pytest.raises(Denied):
        Amqp091(broker, Login("guest", namesake))


def test_a_visitor_can_make_a_vhost_and_goes_with_it(broker, token):
    admin = token([*OWN_TOPICS, "tag:administrator"])
    assert bearer(broker, admin, "/api/vhosts/brief", "PUT").status == 201
    with Amqp091(broker, Login("", admin, "brief")) as client:
        Api(broker).delete("/api/vhosts/brief")
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="was deleted"):
            client.connection.sleep(60)


def test_a_token_expires_unless_it_is_renewed(broker, token):
    brief = Login("", token(exp=time.time() + 900))
    with Amqp091(broker, brief) as lapsing, Amqp091(broker, brief) as renewing:
        renewing.publish(Letter(b"", "ann.news"))
        renewing.connection.update_secret(token(["write:*/*/new.*"]), "renewal")
        broker.advance_clock(1000)
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="has expired"):
            lapsing.connection.sleep(60)
        renewing.publish(Letter(b"", "new.news"))
        with pytest.raises(Denied):
            renewing.publish(Letter(b"", "ann.news"))
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match=r"530.*not for user"):
            renewing.connection.update_secret(token(sub="bob"), "theft")


def test_amqp10_renews_through_its_management_link(broker, token):
    client = pytest.importorskip("rabbitmq_amqp_python_client")
    url = f"amqp://127.0.0.1:{broker.amqp_port}"
    options = client.OAuth2Options(token=token(["read:*/*"]))
    connection = client.Environment(uri=url, oauth2_options=options).connection()
    connection.dial()
    queue = client.ClassicQueueSpecification("renewed")
    with pytest.raises(client.ValidationCodeException):
        connection.management().declare_queue(queue)
    connection.refresh_token(token())
    assert connection.management().declare_queue(queue).name == "renewed"
    connection.close()


def test_a_slow_service_holds_up_only_its_own_login(broker, provider, token):
    answers = []
    waiting = threading.Thread(
        target=lambda: answers.append(broker.http("GET", "/api/whoami", auth=("slow", "x")))
    )
    waiting.start()
    assert provider.asked.wait(60)
    for login in (Login(), Login("", token()), Login("ann", "sé&cret")):
        with Amqp091(broker, login) as client:
            client.publish(Letter(b"", "ann.news"))
    assert not answers
    provider.released.set()
    assert eventually(lambda: answers)[0].status == 503
    provider.released.clear()


@pytest.mark.parametrize(("name", "method"), [("slow", "post"), ("odd", "post"), ("ann", "get")])
def test_a_service_that_fails_admits_nobody(provider, name, method, caplog):
    url = f"{provider.url}/user"
    settings = Settings(auth_http_url=url, auth_http_method=method, login_timeout_seconds=0.4)
    with pytest.raises(Refused) as refusal:
        asyncio.run(LoginService(settings, Nodes()).check(name, b"hidden", "127.0.0.1"))
    assert refusal.value.code is Code.UNAVAILABLE
    assert "identity provider" in caplog.text and "hidden" not in caplog.text


@pytest.mark.parametrize("protocol", [*PROTOCOLS, Http])
def test_the_service_can_shut_a_user_out_of_a_vhost(broker, provider, protocol):
    provider.vhost_forms.clear()
    with pytest.raises(Denied), protocol(broker, Login("shut-out", "sé&cret")) as client:
        client.publish(Letter(b"", "shut-out.news"))
    form = {"username": ["shut-out"], "vhost": ["/"], "ip": ["127.0.0.1"], "tags": ["management"]}
    assert form in provider.vhost_forms


def test_a_login_holds_only_in_the_vhosts_that_the_service_allowed(provider):
    urls = {"auth_http_url": f"{provider.url}/user", "auth_http_vhost_url": f"{provider.url}/vhost"}
    settings, tree = Settings(**urls, login_timeout_seconds=60), Nodes()

    def log_in(name):
        return asyncio.run(LoginService(settings, tree).check(name, "sé&cret".encode(), "::1"))

    tree.add(Node(1, Vhost("shop")))
    ann = log_in("ann")
    assert ann.allows("shop", "configure", "orders") and not ann.rights_in("never-asked")
    with pytest.raises(Refused) as refusal:
        log_in("puzzling")
    assert refusal.value.code is Code.UNAVAILABLE
    for number in range(2, 52):
        tree.add(Node(number, Vhost(f"shop-{number}")))
    with pytest.raises(Refused, match="over 50 vhosts"):
        log_in("ann")


def test_keys_follow_their_provider_and_outlast_it_for_a_day(provider, monkeypatch):
    settings, now = Settings(oauth_jwks_url=f"{provider.url}/keys"), [0]
    published = PublishedKeys(settings, Provider(settings), lambda: now[0])

    async def knows(key_id, seconds_later):
        now[0] += seconds_later
        return bool(await published.find(key_id, "RS256"))

    async def story():
        assert await knows("one", 0)
        monkeypatch.setattr(provider, "keys", {"one": KEY, "two": OTHER_KEY})
        assert await knows("two", 2)
        monkeypatch.setattr(provider, "keys", {"two": OTHER_KEY})
        assert not await knows("one", 301)
        monkeypatch.setattr(provider, "keys", None)
        assert await knows("two", 301)
        with pytest.raises(Refused, match="identity provider"):
            await knows("two", 24 * 3600)

    asyncio.run(story())


def test_a_key_file_and_roles_in_other_claims(tmp_path, token):
    path = tmp_path / "key.pem"
    path.write_text("not a key")
    settings = Settings(
        oauth_key_file=str(path),
        oauth_scope_claims=("realm.roles",),
        oauth_scope_aliases=("Night Shift=rabbitmq.tag:monitoring rabbitmq.read:*/*",),
        oauth_user_claims=("email",),
    )
    with pytest.raises(StartupError, match="holds no public key"):
        Tokens(settings)
    path.write_bytes(KEY.public_key().public_bytes(Encoding.PEM, PublicFormat.PKCS1))
    tokens = Tokens(settings)
    signed = token([], realm={"roles": ["Night Shift", "write:*/*"]}, email="a@example.com")
    user = asyncio.run(tokens.read(signed.encode()))
    assert (user.name, user.tags, user.rights_in("/")) == (
        "a@example.com",
        ("monitoring",),
        {"read"},
    )
    with pytest.raises(Refused, match="no known key"):
        asyncio.run(tokens.read(token(key="s" * 32, algorithm="HS256").encode()))


@pytest.mark.parametrize(
    ("scope", "allowed", "refused"),
    [
        ("read:%2F/a.b", "a.b", "axb"),
        ("read:*/a*b*b", "a-b-b-b", "ab"),
        ("read:*/%2A", "*", "a"),
        ("read:{vhost}/q-{sub}", "q-*", "q-bob"),
    ],
)
def test_wildcards(scope, allowed, refused):
    user = ScopedVisitor("", [scope, "read:*/*{absent}*", "read:*"], {"sub": "*"})
    assert user.allows("/", "read", allowed) and not user.allows("/", "write", allowed)
    assert not user.allows("/", "read", refused)
    assert not user.key_pattern("/", "read", allowed).matches("")
