"""``/v1/captures`` as a WebSocket: each binary message is a msgpack push, and is answered with its report once durable.

A caller who may not push is told why at the handshake. Any other failure closes the socket: the sender then repeats
the push over HTTP, and gets the error there.
"""

from prometheus_client import Histogram
from starlette.responses import JSONResponse
from starlette.websockets import WebSocket, WebSocketDisconnect

from rollstitch.errors import Forbidden, RollstitchError, Unauthorized
from rollstitch.records.fields import DEFAULT_RUN, checked_id
from rollstitch.server.http.access import PUSH, challenge
from rollstitch.server.http.routing import PROBLEM_TYPE, problem_of
from rollstitch.server.settings import MIB
from rollstitch.server.state import State
from rollstitch.service.budget import Share
from rollstitch.service.decoding import Decoder
from rollstitch.service.ingest import Ingest
from rollstitch.wire import encoding

_IDLE, _WRONG_KIND_OF_MESSAGE, _REFUSED = 1001, 1003, 1008
_SOCKET_BYTES = 2 * encoding.LARGEST_SOCKET_MESSAGE  # one on its way in, and the last, which the parser keeps


async def push_socket(socket: WebSocket) -> None:
    state: State = socket.app.state.rollstitch
    share = Share(state.service.budget)
    try:
        async with share.patience:
            state.access.check(socket.headers, PUSH)
            run = checked_id("run", socket.query_params.get("run", DEFAULT_RUN))
            share.reserve_socket(_SOCKET_BYTES)
            await socket.accept()
            seconds = state.service.meters.request_seconds.labels("SOCKET /v1/captures")
            while await _serve_one(socket, state, run, share, seconds):
                pass
    except (Unauthorized, Forbidden) as error:
        headers = challenge(socket.headers) if isinstance(error, Unauthorized) else None
        await socket.send_denial_response(JSONResponse(vars(problem_of(error)), error.status, headers, PROBLEM_TYPE))
    except RollstitchError as error:
        await socket.close(_REFUSED, error.code)
    except TimeoutError:
        await socket.close(_IDLE, "idle")
    except WebSocketDisconnect:
        pass
    finally:
        share.close()


async def _serve_one(socket: WebSocket, state: State, run: str, share: Share, seconds: Histogram) -> bool:
    """False once the socket is closed."""
    message = await share.on_caller(socket.receive())
    if (data := message.get("bytes")) is None:
        if message["type"] == "websocket.receive":
            await socket.close(_WRONG_KIND_OF_MESSAGE, "send msgpack, in binary messages")
        return False
    state.admit(is_push=True)
    share.set_upload(len(data))
    with seconds.time():
        decoder = Decoder(state.service, encoding.MSGPACK, state.settings.max_record_mb * MIB, None)
        ingest = Ingest(state.service, run)
        await ingest.store(await decoder.decode(data, last=True))
    share.set_upload(0)
    await share.on_caller(socket.send_bytes(encoding.pack(ingest.report)))
    return True
