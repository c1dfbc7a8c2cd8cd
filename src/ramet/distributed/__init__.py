"""What the learner's ranks share: a process group, and weights sharded by FSDP2."""
