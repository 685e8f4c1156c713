"""Has the model types that differ from Llama only by names and options. Each is a `Decoder` in one of these tables."""
