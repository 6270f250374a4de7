"""What each kind of device provides: large pieces of memory that live as long as any process has their descriptor."""

from abc import ABC, abstractmethod

from torch import Tensor


class CannotHoldError(Exception):
    """This device cannot share memory by descriptor, and the message says why. Weights then load privately."""


class Chunk(ABC):
    """One mapping. It lasts until this object and every view of `data` are gone, and needs no open descriptor."""

    data: Tensor
    """uint8 [size], at a multiple of 2 MiB. Its address never changes."""

    def populate(self, stop: int) -> None:  # noqa: B027
        """Called before the bytes up to `stop` are first written."""

    @abstractmethod
    def seal(self, used: int) -> int:
        """Waits for every write, and makes an allocated chunk read-only. Returns a descriptor that the caller closes.

        Bytes from `used` on are never read again.
        """

    @abstractmethod
    def checksum(self, start: int, stop: int) -> int:
        """64 bits that depend on each of these bytes. `start` and `stop` are multiples of 256.

        Another thread calls this while steps run. It must release the GIL, and disturb no stream or graph capture.
        """


class ChunkSource(ABC):
    """Makes and maps the chunks of one device."""

    piece_bytes: int
    """The bytes under one checksum. A few milliseconds' worth."""

    @abstractmethod
    def allocate(self, least: int, filled: int) -> Chunk:
        """A writable chunk of at least `least` bytes. The slice's earlier chunks have `filled` bytes between them.

        Raises CannotHoldError, or what the device's allocator raises when it has no room.
        """

    @abstractmethod
    def map(self, fd: int, size: int) -> Chunk:
        """A sealed chunk, read-only. `size` is the length of the writer's `data`. The caller keeps the descriptor.

        Raises CannotHoldError if the memory is lost, as after a GPU's reset.
        """
