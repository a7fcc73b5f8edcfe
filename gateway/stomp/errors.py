"""How a refusal is worded as an ERROR frame, which always ends the connection."""

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.outcomes import Failed, Problem, Rejected

# RabbitMQ's `message` is a short phrase. For other codes it says "precondition_failed".
_PHRASES = {
    **dict.fromkeys((Code.LOGIN_FAILED, Code.NO_VHOST), "Bad CONNECT"),
    **dict.fromkeys((Code.MALFORMED, Code.INTERNAL, Code.TIMEOUT), "Processing error"),
    **dict.fromkeys((Code.ACCESS_REFUSED, Code.EXCLUSIVE), "access_refused"),
    **dict.fromkeys((Code.FORCED, Code.SHUTDOWN, Code.MOVED), "connection_forced"),
    Code.NOT_FOUND: "not_found",
    Code.LOCKED: "resource_locked",
    Code.NOT_IMPLEMENTED: "not_implemented",
}


class StompError(Refused):
    """A refusal, with RabbitMQ's phrase for it and with what else its ERROR frame says."""

    def __init__(self, code: Code, text: str, phrase: str = "") -> None:
        super().__init__(code, text)
        self.phrase = phrase or _PHRASES.get(code, "precondition_failed")
        self.headers = {"message": text, "x-code": code.value, "content-type": "text/plain"}
        self.body = f"{code.name} - {text}"


def worded(error: Refused, phrase: str = "") -> StompError:
    if isinstance(error, StompError):
        return error
    location = (error.location or {}).get("stomp")
    text = f"{error.text}: connect to {location}" if location else error.text
    stomp_error = StompError(error.code, text, phrase)
    if location:
        stomp_error.headers["x-location"] = location
    return stomp_error


def error_of(problem: Problem) -> Refused | None:
    """An unroutable message is no error: like RabbitMQ, we send its RECEIPT."""
    match problem:
        case Failed():
            return problem.error
        case Rejected():
            first = problem.rejections[0]
            error = StompError(Code.PRECONDITION_FAILED, first.description)
            error.headers |= {"x-code": "rejected", "x-queue": first.queue}
            error.headers["x-reason"] = first.reason.value
            error.body = "\n".join(rejection.description for rejection in problem.rejections)
            return error
    return None
