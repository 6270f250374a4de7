"""The parts of `phalanx run-batch` and `phalanx generate --input-file`."""
