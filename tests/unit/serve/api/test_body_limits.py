import asyncio
import json

from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import Response

from crossray_serve.api import body_limits
from crossray_serve.api.body_limits import BodyLimitMiddleware
from crossray_serve.api.schema import MAX_BODY_BYTES, MAX_JSON_VALUES


async def send_request(app, *chunks, delay_seconds=0.0, is_complete=True):
    """Return the status of a POST whose body arrives as `chunks`, and then ends if `is_complete` or else stalls."""
    pending_chunks, response_messages = list(chunks), []

    async def receive():
        await asyncio.sleep(delay_seconds if pending_chunks else 3600)
        chunk = pending_chunks.pop(0)
        return {"type": "http.request", "body": chunk, "more_body": bool(pending_chunks) or not is_complete}

    async def send(message):
        response_messages.append(message)

    await app({"type": "http", "method": "POST", "headers": []}, receive, send)
    return response_messages[0]["status"]


def test_missing_or_slow_body_times_out(monkeypatch):
    monkeypatch.setattr(body_limits, "MAX_LAG_SECONDS", 0.5)
    app = BodyLimitMiddleware(Response())
    assert asyncio.run(send_request(app)) == 408
    assert asyncio.run(send_request(app, bytes(2**20), *[b" "] * 99, delay_seconds=0.05)) == 408
    assert asyncio.run(send_request(app, *[bytes(2**16)] * 20, delay_seconds=0.05)) == 200


def test_oldest_stalled_upload_is_evicted_for_a_new_request():
    async def run_uploads():
        app, body = BodyLimitMiddleware(Response()), bytes(MAX_BODY_BYTES)
        stalled = [asyncio.create_task(send_request(app, body, is_complete=False)) for _ in range(8)]
        await asyncio.sleep(0.1)
        assert await send_request(app, bytes(2**20)) == 200
        assert await stalled[0] == 429
        assert not any(task.done() for task in stalled[1:])

    asyncio.run(run_uploads())


@given(st.text('[]{},"\\ a', min_size=1, max_size=6))
def test_json_values_are_counted_only_outside_strings(fragment):
    app, text = BodyLimitMiddleware(Response()), fragment * (MAX_JSON_VALUES + 1)
    assert asyncio.run(send_request(app, json.dumps([text, text]).encode())) == 200
    many_values = f"[{json.dumps(fragment)}{',[]' * MAX_JSON_VALUES}]"
    assert asyncio.run(send_request(app, many_values.encode())) == 413
    assert asyncio.run(send_request(app, f'["\u2200",{many_values}]'.encode("utf-16"))) == 413
