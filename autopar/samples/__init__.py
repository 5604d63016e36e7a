"""What a traced forward does with the samples of its batch, and so whether and how the batch can be cut."""
