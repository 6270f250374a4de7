from typing import NewType

Pool = NewType("Pool", object)
Exchange = NewType("Exchange", object)

def instruction_sets() -> list[str]:
    """Those that this processor has, fastest first."""

def new_pool(threads: int, /) -> Pool: ...
def encode(instruction_set: str, dtype: str, kernel: str, arguments: list[float | Exchange], /) -> bytes:
    """One call of a kernel, with pointers given as addresses. Calls can be concatenated."""

def run(pool: Pool, calls: bytes, /) -> bool:
    """Runs encoded calls in order, without the GIL. False if it stopped at an aborted collective."""

def exchange_bytes(size: int, /) -> int: ...
def new_exchange(fd: int, rank: int, size: int, /) -> Exchange: ...
def abort_exchange(exchange: Exchange, /) -> None: ...
def entered(exchange: Exchange, /) -> int: ...
def waited_s(exchange: Exchange, /) -> float: ...
