"""phalanx health

A container runs this every few seconds, so it imports only what the one probe needs.
"""

import argparse
from dataclasses import dataclass

from phalanx.errors import ConfigError, UnavailableError, first_line
from phalanx.host.flags import add_flags, flag, read_flags
from phalanx.net.addresses import join_address, split_address

_TIMEOUT_S = 2


@dataclass(frozen=True)
class HealthFlags:
    address: str = flag(
        "127.0.0.1:50051", "the HOST:PORT of a server's gRPC or of a shard, or http://HOST:PORT for a --health-port"
    )
    shard_secret: str | None = flag(None, "needed to probe a shard that has one", secret=True)
    live: bool = flag(False, "ask only whether the process answers, and not whether it is ready")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, HealthFlags)


def run(arguments: argparse.Namespace) -> int:
    flags = HealthFlags(**read_flags(HealthFlags, arguments))
    if "://" in flags.address:
        healthy = _probe_http(flags.address, flags.live)
    else:
        healthy = _probe_grpc(flags.address, flags.live, flags.shard_secret)
    print(f"{flags.address} is {'' if healthy else 'not '}{'live' if flags.live else 'ready'}")
    return 0 if healthy else 1


def _probe_grpc(address: str, live: bool, secret: str | None) -> bool:
    """A scheduler's container has the secret too, and deriving a key is slow. So plain gRPC is tried first."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    target, options = join_address(*split_address(address)), [("grpc.enable_http_proxy", 0)]
    request = health_pb2.HealthCheckRequest(service="liveness" if live else "")

    def ask(channel: grpc.Channel) -> bool | str:
        """Or why there was no answer."""
        with channel:
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=_TIMEOUT_S)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise _silent(address) from None
                return " ".join((error.details() or error.code().name).split())
        return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)

    answer = ask(grpc.insecure_channel(target, options))
    if isinstance(answer, str) and secret and "Connection refused" not in answer:
        from phalanx.net.shard_identity import NAME_OPTION, derive_identity

        credentials = derive_identity(secret).channel_credentials()
        answer = ask(grpc.secure_channel(target, credentials, [*options, NAME_OPTION]))
    if isinstance(answer, str):
        raise UnavailableError(
            f"Cannot probe {address}: {answer}. A shard needs its own --shard-secret. For a scheduler with TLS, give "
            "http://HOST:PORT of --health-port."
        )
    return answer


def _probe_http(url: str, live: bool) -> bool:
    import http.client

    scheme, _, address = url.rstrip("/").partition("://")
    if scheme != "http" or "/" in address:
        raise ConfigError(f"{url!r} is not http://HOST:PORT. A scheduler with TLS has a plain port, --health-port.")
    path = "/live" if live else "/health"
    connection = http.client.HTTPConnection(*split_address(address), timeout=_TIMEOUT_S)
    try:
        connection.request("GET", path)
        status = connection.getresponse().status
    except TimeoutError:
        raise _silent(url) from None
    except http.client.HTTPException:
        raise UnavailableError(f"{url} does not speak plain HTTP. Give --health-port, or gRPC's HOST:PORT.") from None
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"Cannot probe {url}: {first_line(error)}.") from None
    finally:
        connection.close()
    if status not in (200, 503):
        raise UnavailableError(f"{url} answered {path} with {status}; it is not a Phalanx server.")
    return status == 200


def _silent(address: str) -> UnavailableError:
    return UnavailableError(f"{address} did not answer in {_TIMEOUT_S} s.")
