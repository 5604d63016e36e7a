"""What runs on a rank: process groups, sharded state, and the emitted graphs."""
