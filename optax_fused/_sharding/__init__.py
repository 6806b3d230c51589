"""Where arrays live: on which devices, in which shards, and in which memory."""
