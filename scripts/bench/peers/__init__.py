"""What jshard is measured against. A peer uses nothing of jshard's but a config."""
