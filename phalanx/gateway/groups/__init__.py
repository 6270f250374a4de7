"""The groups of `phalanx serve --data-parallel-size`, which run as children of their gateway."""
