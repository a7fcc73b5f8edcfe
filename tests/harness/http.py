"""A client for the tests, which holds every answer against the OpenAPI description."""

import re

_described = {}


def operations(broker):
    """Each operation by method and path template."""
    if not _described:
        paths = broker.http("GET", "/api/openapi.json", auth=False).json["paths"]
        for path, methods in paths.items():
            _described.update({(method.upper(), path): each for method, each in methods.items()})
    return _described


def template_of(broker, method, path):
    fitting = [
        template
        for verb, template in operations(broker)
        if verb == method and re.fullmatch(re.sub(r"\{\w+\}", "[^/]*", template), path)
    ]
    assert fitting, f"{method} {path} is not described"
    return min(fitting, key=lambda template: template.count("{"))


class Api:
    """In a path, `~` stands for the vhost."""

    def __init__(self, broker, vhost="%2F", auth=True):
        self.broker = broker
        self.vhost = vhost
        self.auth = auth
        self.succeeded = set()

    def call(self, method, path, body=None, headers=None):
        path = path.replace("~", self.vhost, 1)
        answer = self.broker.http(method, path, body, auth=self.auth, headers=headers)
        template = template_of(self.broker, method, path.partition("?")[0])
        responses = operations(self.broker)[method, template]["responses"]
        assert str(answer.status) in responses, f"{method} {path}: {answer}"
        content = responses[str(answer.status)].get("content", {})
        assert bool(content) == bool(answer.body), f"{method} {path}: {answer}"
        assert not content or answer.headers.get_content_type() in content
        if answer.status >= 400:
            assert {"error", "reason"} <= answer.json.keys()
        else:
            self.succeeded.add((method, template))
        assert (answer.status == 503) == ("Retry-After" in answer.headers)
        return answer

    def status(self, method, path, body=None):
        return self.call(method, path, body).status

    def ok(self, method, path, body=None):
        answer = self.call(method, path, body)
        assert answer.status < 300, f"{method} {path}: {answer}"
        return answer.json

    def refusal(self, status, method, path, body=None):
        answer = self.call(method, path, body)
        assert answer.status == status, f"{method} {path}: {answer}"
        return answer.json["reason"]

    def get(self, path):
        return self.ok("GET", path)

    def put(self, path, body=None):
        return self.ok("PUT", path, body)

    def post(self, path, body=None):
        return self.ok("POST", path, body)

    def delete(self, path):
        return self.ok("DELETE", path)

    def declare(self, queue, **arguments):
        named = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
        self.put(f"/api/queues/~/{queue}", {"arguments": named})

    def try_publish(self, key, payload="", exchange="amq.default", **properties):
        properties = {"delivery_mode": 2} | properties
        body = {"routing_key": key, "payload": payload, "properties": properties}
        return self.call("POST", f"/api/exchanges/~/{exchange}/publish", body)

    def publish(self, key, *payloads, **more):
        for payload in payloads:
            answer = self.try_publish(key, payload, **more)
            assert answer.json == {"routed": True}, answer

    def take(self, queue, count=1000, ackmode="ack_requeue_false", **more):
        body = {"count": count, "ackmode": ackmode, **more}
        return self.post(f"/api/queues/~/{queue}/get", body)

    def peek(self, topic, subscription=""):
        path = f"/api/topics/~/{topic}/peek?count=1000&subscription={subscription}"
        return payloads(self.get(path))


def payloads(messages):
    return [message["payload"] for message in messages]


def names(rows):
    return [row["name"] for row in rows]
