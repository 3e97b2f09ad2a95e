"""The Python clients. They speak msgpack, send each prompt's new tail only, and retry what is safe to retry."""
