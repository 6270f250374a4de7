"""What schedulers, shards and clients must all read alike."""
