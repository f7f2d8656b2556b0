"""Runs in a guest, on port 8000. It answers HTTP with the request's path, and echoes one WebSocket message.

It imports little, since imports are slow under emulation.
"""

import binascii
import hashlib
import socket

WEBSOCKET_SUFFIX = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def echo_message(stream, key):
    accept = binascii.b2a_base64(hashlib.sha1(key + WEBSOCKET_SUFFIX).digest(), newline=False)
    stream.write(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n")
    stream.write(b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept)
    stream.flush()
    # The message and then the client's closing frame. Both are short enough to have their length in one byte.
    for _ in range(2):
        kind, length, *mask = stream.read(6)
        payload = bytes(byte ^ mask[index % 4] for index, byte in enumerate(stream.read(length & 127)))
        stream.write(bytes([kind, len(payload)]) + payload)
        stream.flush()


def answer(stream):
    path = stream.readline().split()[1]
    fields = (line.split(b":", 1) for line in iter(stream.readline, b"\r\n"))
    headers = {name.lower(): value.strip() for name, value in fields}
    if key := headers.get(b"sec-websocket-key"):
        echo_message(stream, key)
    else:
        stream.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n")
        stream.write(b"Content-Length: %d\r\n\r\n%s" % (len(path), path))


listener = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
while True:
    with listener.accept()[0] as connection, connection.makefile("rwb") as stream:
        answer(stream)
