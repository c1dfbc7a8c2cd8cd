"""Generation engines: from token ids to sampled token ids."""
