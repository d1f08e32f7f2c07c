import asyncio
import gzip
import json

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from rlkernel.errors import UsageError
from rlkernel.grading.config import MAX_SOURCE_BYTES
from rlkernel.grading.http import server as server_module
from rlkernel.grading.http.server import MAX_BODY_BYTES, Server, ServerConfig
from rlkernel.types import Rules
from tests.grading.http.served import ScriptedGrader, served, until

TOKEN = "a-token-of-enough-length"


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


async def ask(server, path="/v1/grade", method="POST", **options):
    async with aiohttp.request(method, server.url + path, **options) as response:
        return response.status, strict_json(await response.text()), response.headers


def grade(server, kernel, **options):
    return asyncio.ensure_future(ask(server, json={"problem": "p", "kernel": kernel}, **options))


async def scrape(server):
    async with aiohttp.request("GET", f"{server.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


async def test_a_request_overrides_only_the_rules_that_it_states():
    grader = ScriptedGrader()
    async with Server(grader, ServerConfig(port=0), Rules(precision="relaxed")) as server:
        status, verdict, _ = await ask(server, json={"problem": "p", "kernel": "ok", "backend": "cpp", "fresh": True})
        _, vetting, _ = await ask(server, "/v1/vet", json={"problem": "p"})
    assert (status, verdict["status"], verdict["speedup"], verdict["kernel_ms"]) == (200, "ok", 3.0, None)
    assert grader.calls == [("p", "ok", Rules(backend="cpp", precision="relaxed"), True)]
    assert vetting["precision"] == "relaxed"


async def test_odd_but_valid_bodies_are_graded_and_answered_in_strict_json():
    body = json.dumps({"problem": "p", "kernel": "\ud800 é wrong"}).encode()
    async with served() as (server, _):
        form = {"Content-Type": "application/x-www-form-urlencoded"}  # what `curl -d` says
        _, verdict, _ = await ask(server, data=b"\xef\xbb\xbf" + body + b"\r\n", headers=form)
    assert (verdict["feedback"], verdict["error"]) == ("? é wrong", None)


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b"", 400, "not JSON"),
        (b'{"problem": ', 400, "not JSON"),
        (b'{"problem": "\xff"}', 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"problem": "p"}', 400, "'kernel' is required"),
        (b'{"problem": "p", "kernel": 3}', 400, "'kernel': Input should be a valid string"),
        (
            b'{"problem": "p", "kernel": "ok", "backend": "metal"}',
            400,
            "'cuda', 'triton', 'helion', 'tilelang', 'cute' or 'cpp'",
        ),
        (b'{"problem": "p", "kernel": "ok", "sandbox": false}', 400, "unknown key 'sandbox'"),
        (b'{"problem": "p", "kernel": "ok", "\\ud800": 1}', 400, ""),
        (json.dumps({"problem": "p", "kernel": "é" * (MAX_SOURCE_BYTES // 2 + 1)}).encode(), 413, "the kernel has"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "over the limit"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_a_bad_request_is_refused_with_its_cause(body, code, cause):
    async with served() as (server, grader):
        status, answer, _ = await ask(server, data=body)
    assert (status, grader.calls) == (code, [])
    assert cause in answer["error"]


async def test_the_size_limit_holds_after_decompression():
    async with served() as (server, _):
        body = gzip.compress(b" " * 2 * MAX_BODY_BYTES)
        assert (await ask(server, data=body, headers={"Content-Encoding": "gzip"}))[0] == 413


@pytest.mark.parametrize(("length", "code"), [(10**12, b"413"), (100, b"408")])
async def test_a_body_that_never_comes_is_not_waited_for(monkeypatch, length, code):
    monkeypatch.setattr(server_module, "UPLOAD_TIMEOUT_S", 0.05)
    async with served() as (server, _):
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(server.url).port)
        writer.write(f"POST /v1/grade HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
        assert (await reader.readline()).split()[1] == code
        writer.close()


async def test_other_paths_name_the_right_ones():
    async with served() as (server, _):
        missing, wrong_method = await ask(server, "/grade"), await ask(server, method="GET")
    assert (missing[0], wrong_method[0], wrong_method[2]["Allow"]) == (404, 405, "POST")
    assert "/v1/grade" in missing[1]["error"]


async def test_a_failing_grader_gives_5xx_and_the_server_goes_on():
    async with served() as (server, _):
        broken, bug, fine = [await grade(server, kernel) for kernel in ("no-card", "bug", "ok")]
    assert broken[:2] == (503, {"error": "there is no card"})
    assert (bug[0], fine[0]) == (500, 200)
    assert "private" not in bug[1]["error"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "example.invalid"])
@pytest.mark.parametrize("token", [None, "short"])
def test_only_loopback_goes_without_a_token(host, token):
    with pytest.raises(UsageError, match="RLKERNEL_TOKEN"):
        Server(ScriptedGrader(), ServerConfig(host=host), Rules(), token)


async def test_a_token_guards_all_but_health():
    async with served(TOKEN) as (server, grader):
        for offered in ("", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"):
            assert (await grade(server, "ok", headers={"Authorization": offered}))[0] == 401
        assert (await grade(server, "ok"))[0] == 401
        assert (await ask(server, "/metrics", "GET"))[0] == 401
        assert (await ask(server, "/health", "GET"))[0] == 200
        assert not grader.calls
        assert (await grade(server, "ok", headers={"Authorization": f"Bearer {TOKEN}", "Host": "gpu-box"}))[0] == 200


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://example.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.invalid:8400"}, 403),
        ({"Host": "127.0.0.1.rebound.invalid"}, 403),
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:8400"}, 200),
    ],
)
async def test_web_pages_cannot_use_a_server_without_a_token(headers, code):
    async with served() as (server, _):
        assert (await grade(server, "ok", headers=headers))[0] == code


async def test_a_full_queue_gives_429_until_a_client_leaves():
    async with served(max_queue=2) as (server, grader):
        leaving, staying = grade(server, "wait ok"), grade(server, "wait wrong")
        await until(lambda: len(grader.calls) == 2)
        status, _, headers = await grade(server, "ok")
        assert (status, int(headers["Retry-After"])) == (429, 2)
        assert (await scrape(server))["rlkernel_queued",] == 2
        leaving.cancel()
        await until(lambda: grader.cancelled == 1)
        assert (await grade(server, "ok"))[0] == 200
        grader.gate.set()
        assert (await staying)[1]["status"] == "wrong"
        metrics = await scrape(server)
    assert metrics["rlkernel_queued",] == 0
    assert metrics["rlkernel_cancelled_total",] == metrics["rlkernel_responses_total", "429"] == 1
    assert metrics["rlkernel_verdicts_total", "cuda", "ok"] == metrics["rlkernel_verdicts_total", "cuda", "wrong"] == 1
    assert metrics["rlkernel_stage_seconds_total", "build"] == 4
    assert metrics["rlkernel_grader", "calls"] == 3


@pytest.mark.parametrize(("finishes", "code"), [(True, 200), (False, 503)])
async def test_stopping_answers_every_accepted_request(finishes, code):
    async with served(grace_s=60 if finishes else 0) as (server, grader):
        accepted = grade(server, "wait ok")
        await until(lambda: grader.calls)
        server.stop(60)
        status, _, headers = await grade(server, "ok")
        assert (status, "Retry-After" in headers) == (503, True)
        assert (await ask(server, "/health", "GET"))[0] == 503
        if finishes:
            asyncio.get_running_loop().call_later(0.05, grader.gate.set)
    assert ((await accepted)[0], grader.cancelled) == (code, not finishes)


async def test_a_taken_port_is_named():
    async with served() as (server, _):
        with pytest.raises(UsageError, match="already in use"):
            async with served(port=URL(server.url).port):
                pass
