"""The listening socket and TLS settings. Both are validated before the model loads, so that errors surface early."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trunkline.errors import StartupError

SEND_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_keyfile_password: str | None = field(default=None, repr=False)
    ssl_ca_certs: Path | None = None

    def load_tls_settings(self) -> dict[str, Any]:
        """Validate the TLS files and return the corresponding keyword arguments for `uvicorn.Config`."""
        if self.ssl_certfile is None:
            if self.ssl_keyfile or self.ssl_ca_certs or self.ssl_keyfile_password:
                raise StartupError("--ssl-keyfile, --ssl-keyfile-password and --ssl-ca-certs require --ssl-certfile.")
            return {}
        ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            ssl_context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, self.ssl_keyfile_password or "")
        except OSError as error:
            message = (
                f"--ssl-certfile and --ssl-keyfile must be a certificate and its key in PEM format. "
                f"An encrypted key requires --ssl-keyfile-password: {error}"
            )
            raise StartupError(message) from None
        try:
            if self.ssl_ca_certs:
                ssl_context.load_verify_locations(self.ssl_ca_certs)
        except OSError as error:
            raise StartupError(f"--ssl-ca-certs {self.ssl_ca_certs} must contain PEM certificates: {error}") from None
        return {
            "ssl_certfile": str(self.ssl_certfile),
            "ssl_keyfile": str(self.ssl_keyfile) if self.ssl_keyfile else None,
            "ssl_keyfile_password": self.ssl_keyfile_password,
            "ssl_ca_certs": str(self.ssl_ca_certs) if self.ssl_ca_certs else None,
            "ssl_cert_reqs": ssl.CERT_REQUIRED if self.ssl_ca_certs else ssl.CERT_NONE,
        }

    def bind(self) -> socket.socket:
        listener = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Linux then closes a connection whose client reads nothing for this long, which frees its buffered response
            # and its queue slot.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SEND_TIMEOUT_SECONDS)
        with self._convert_socket_errors():
            listener.bind((self.host, self.port))
        return listener

    def listen(self, listener: socket.socket, backlog: int) -> str:
        """Start listening and return the server's URL.

        This can fail after `bind` succeeded: two servers that start together can both bind a port, but only one can
        listen on it.
        """
        with self._convert_socket_errors():
            listener.listen(backlog)
        host, port = listener.getsockname()[:2]
        return f"http{'s' * bool(self.ssl_certfile)}://{f'[{host}]' if ':' in host else host}:{port}"

    @contextmanager
    def _convert_socket_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"Cannot listen on {self.host} port {self.port}: {error.strerror}.") from error
