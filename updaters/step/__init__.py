"""What a step computes, for no device in particular."""
