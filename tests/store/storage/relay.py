"""A slow or stopping link to a test's PostgreSQL server."""

import contextlib
import socket
import threading
import time
from urllib.parse import urlsplit


class Relay:
    """Connect to `url`. Each connection's bytes to the server go at `bytes_per_second` at most.

    A connection that sends `stop_after` gets no byte further, though it stays open.
    """

    def __init__(self, url, bytes_per_second=1e12, stop_after=None):
        server = urlsplit(url)
        self._server = server.hostname, server.port
        self._bytes_per_second, self._stop_after = bytes_per_second, stop_after
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        self._sockets = [self._listener]
        self.url = url.replace(f":{server.port}/", f":{self._listener.getsockname()[1]}/")
        self.stopped = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._server)
                self._sockets += client, server
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, to_server):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if to_server and self._stop_after and self._stop_after in data:
                    # Just the last bytes stay behind, so that the server has the most it can.
                    target.sendall(data[:-3])
                    self.stopped.set()
                    return
                target.sendall(data)
                if to_server:
                    time.sleep(len(data) / self._bytes_per_second)
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
