"""Certificates, for both ends of both ports."""

import ssl
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc

from phalanx.errors import ConfigError

File = str | PathLike[str] | None


@dataclass(frozen=True)
class Tls:
    """Files in PEM. A client with no `ca_file` trusts the usual authorities, and a server with one wants a client's
    certificate. The key may be in `cert_file`.
    """

    ca_file: File = None
    cert_file: File = None
    key_file: File = None

    def context(self, *, is_server: bool) -> ssl.SSLContext:
        """Also checks the files, which gRPC would refuse without a reason."""
        if (is_server or self.key_file) and not self.cert_file:
            raise ConfigError("TLS needs a certificate beside the other files.")
        self._contents()
        purpose = ssl.Purpose.CLIENT_AUTH if is_server else ssl.Purpose.SERVER_AUTH
        try:
            context = ssl.create_default_context(purpose, cafile=self.ca_file)
        except ssl.SSLError:
            raise ConfigError(f"{self.ca_file} has no certificate in PEM.") from None
        except OSError as error:
            raise ConfigError(f"Cannot read {self.ca_file}: {error.strerror}.") from None
        if self.ca_file:
            context.verify_mode = ssl.CERT_REQUIRED
        try:
            if self.cert_file:
                # With no password given, OpenSSL would ask the terminal for one.
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError:
            files = " and ".join(map(str, filter(None, (self.cert_file, self.key_file))))
            raise ConfigError(
                f"{files} must hold a certificate and its own key, in PEM and with no password."
            ) from None
        return context

    def server_configuration(self) -> grpc.ServerCertificateConfiguration:
        """For gRPC. Call `context` first, to check the files."""
        authorities, chain, key = self._contents()
        if not (chain and key):
            raise ConfigError(f"{self.cert_file} or its key is empty.")
        return grpc.ssl_server_certificate_configuration([(key, chain)], authorities)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        self.context(is_server=False)
        authorities, chain, key = self._contents()
        return grpc.ssl_channel_credentials(authorities, key, chain)

    def _contents(self) -> list[bytes | None]:
        try:
            files = self.ca_file, self.cert_file, self.key_file or self.cert_file
            return [Path(file).read_bytes() if file else None for file in files]
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
