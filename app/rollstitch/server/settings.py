"""Every setting of the server. Each is a flag of ``rollstitch serve`` and a ``ROLLSTITCH_*`` variable."""

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB = 2**20


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ROLLSTITCH_")

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8470, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    store: str = Field("rollstitch-store", description="The folder of the embedded store.")
    tokenizer: str | None = Field(
        None, description="A tokenizer.json, its folder, or a Hub model: turns ids into text."
    )
    exclude: str | None = Field(
        None, description='A side-call filter added to every seal, as JSON: {"models": ["titler"]}.'
    )
    workers: int = Field(4, ge=1, description="Threads that decode, assemble and encode.")
    cache_mb: int = Field(192, ge=1, description="Memory for the token trees of recent rollouts, in MiB.")
    max_record_mb: int = Field(256, ge=1, le=900, description="The largest record or other single document, in MiB.")
    max_body_mb: int = Field(4096, ge=1, description="The largest stream of records, after inflating, in MiB.")
