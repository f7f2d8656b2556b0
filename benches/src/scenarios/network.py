"""Times one case against the benchmark's server, and prints the result. The arguments are a case and a port.

The server answers `d` with LARGE_MIB of bytes. Anything else it reads to its end, and answers with one byte.
"""

import socket
import statistics
import sys
import time

LARGE_MIB = 32
CONNECTIONS = 50
ADDRESS = socket.gethostbyname("bench.test"), int(sys.argv[2])
BUFFER = bytearray(1 << 20)


def exchange(request: bytes, mebibytes: int, expected: int) -> float:
    began = time.perf_counter()
    with socket.socket() as connection:
        connection.connect(ADDRESS)
        connection.sendall(request)
        for _ in range(mebibytes):
            connection.sendall(BUFFER)
        connection.shutdown(socket.SHUT_WR)
        while count := connection.recv_into(BUFFER):
            expected -= count
    if expected:
        sys.exit("the answer has the wrong length")
    return time.perf_counter() - began


if sys.argv[1] == "download":
    print(LARGE_MIB / exchange(b"d\n", 0, LARGE_MIB << 20))
elif sys.argv[1] == "upload":
    print(LARGE_MIB / exchange(b"u\n", LARGE_MIB, 1))
else:
    print(1000 * statistics.median(exchange(b"c\n", 0, 1) for _ in range(CONNECTIONS)))
