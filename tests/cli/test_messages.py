import json

from tests.harness.http import payloads
from tests.harness.support import eventually


def test_bodies_make_the_round_trip_exactly(cli):
    cli("topics create q")
    cli("publish q", stdin=bytes(range(256)))
    cli("publish q --lines", stdin="one\r\n\nthrée")
    assert "(256 bytes of binary)" in cli("peek q")
    assert cli.run("consume q").stdout_bytes == bytes(range(256)) + b"\n"
    assert cli("peek q --bodies") == cli("consume q --all") == "one\n\nthrée\n"
    assert "no ready messages" in cli.fails(4, "consume q")
    assert cli("consume q --all") == ""


def test_consume_takes_no_more_than_it_prints(cli, api):
    cli("topics create q")
    cli("publish q --lines --transient", stdin="\n".join(map(str, range(9))))
    assert cli("consume q -n 5 --follow").split() == list("01234")
    assert payloads(api.take("q")) == list("5678")


def test_properties_and_headers_arrive(cli):
    cli("topics create q")
    cli("publish q hi --message-id m --ttl 2h -H n=1 -H s=NaN -H", 'quoted="1"')
    assert json.loads(cli("consume q --json"))["properties"] == {
        "message_id": "m",
        "delivery_mode": 2,
        "expiration": "7200000",
        "headers": {"n": 1, "s": "NaN", "quoted": "1"},
    }


def test_a_refused_publish_says_where_it_stopped_and_why_explains_it(cli):
    cli("topics create q -a x-max-length=2 -a x-overflow=reject-publish")
    assert "line 3: " in cli.fails(7, "publish q --lines --message-id full", stdin="a\nb\nc\nd")
    assert "unroutable" in cli.fails(7, "publish k x -e amq.direct --message-id lost")
    cli("topics fence q")
    cli.fails(6, "publish q x")
    assert "the queue was full" in cli("why full")
    assert [event["fate"] for event in eventually(lambda: cli.json("why lost"))] == ["unroutable"]
    assert cli.json("why unheard-of", status=4) == []
    cli("delete queue q")
    assert "user 'guest' deleted it" in cli("why --queue q")


def test_dead_letters_are_replayed(cli, api):
    cli("topics create dead")
    cli("topics create work -a x-dead-letter-exchange= -a x-dead-letter-routing-key=dead")
    cli("publish work --lines", stdin="a\nb")
    cli("consume work --all --reject")
    eventually(lambda: api.peek("dead") == ["a", "b"])
    assert cli("replay dead -n 1") == "1 message replayed (1 to 'work'); 1 left in 'dead'\n"
    cli("publish dead stray")
    assert "1 stayed: it was never dead-lettered" in cli.fails(7, "replay dead")
    assert payloads(api.take("work")) == ["a", "b"]


def test_delayed_messages_are_listed_rescheduled_and_cancelled(cli, api):
    cli("exchanges create later --type x-delayed-message -a x-delayed-type=fanout")
    cli("topics create q")
    cli("bindings create later q")
    cli("publish k second -e later --delay 2d")
    cli("publish k first -e later --delay 1d")
    first, second = cli.json("delayed")
    assert payloads([first, second]) == ["first", "second"]
    assert second["id"] in cli("delayed list later")
    cli("delayed cancel later", first["id"])
    cli("delayed reschedule later --in 0", second["id"])
    eventually(lambda: api.peek("q") == ["second"])
    assert cli.json("delayed") == []
