"""``/v1/captures`` as a WebSocket: each binary message is a msgpack push, and is answered with its report once durable.

Any other outcome closes the socket. The sender then repeats the push over HTTP, and gets the error there.
"""

from starlette.websockets import WebSocket, WebSocketDisconnect

from rollstitch.errors import RollstitchError
from rollstitch.records.fields import DEFAULT_RUN, checked_id
from rollstitch.server.http.access import PUSH
from rollstitch.server.settings import MIB
from rollstitch.service.service import Service
from rollstitch.wire import encoding
from rollstitch.wire.framing import MsgpackFramer

_WRONG_KIND_OF_MESSAGE, _REFUSED = 1003, 1008


async def push_socket(socket: WebSocket) -> None:
    service: Service = socket.app.state.service
    largest = socket.app.state.settings.max_record_mb * MIB
    latency = service.meters.request_seconds.labels("SOCKET /v1/captures")
    try:
        socket.app.state.access.check(socket.headers, PUSH)
        run = checked_id("run", socket.query_params.get("run", DEFAULT_RUN))
        await socket.accept()
        while (message := await socket.receive())["type"] == "websocket.receive":
            if (data := message.get("bytes")) is None:
                await socket.close(_WRONG_KIND_OF_MESSAGE, "send msgpack, in binary messages")
                return
            socket.app.state.admission.admit()
            with latency.time():
                intake = service.intake(run, None)
                await intake.take(MsgpackFramer(largest), data, last=True)
                await socket.send_bytes(encoding.pack(intake.report))
    except RollstitchError as error:
        await socket.close(_REFUSED, error.code)
    except WebSocketDisconnect:
        pass
