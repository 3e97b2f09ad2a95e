"""Settings that ``ROLLSTITCH_*`` variables fill in. One that is empty, or that a platform injected, is not set."""

from typing import Any

from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

# For a Service or a link named rollstitch, Kubernetes and Docker set ROLLSTITCH_PORT to tcp://ADDRESS:PORT.
# One named rollstitch-proxy does the same to ROLLSTITCH_PROXY_PORT.
_LINK_SCHEMES = ("tcp://", "udp://", "sctp://")


class EnvironmentSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ROLLSTITCH_", env_ignore_empty=True)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, _WithoutLinks(settings_cls)


class _WithoutLinks(EnvSettingsSource):
    def __call__(self) -> dict[str, Any]:
        values = super().__call__()
        for name in ("port", "proxy_port"):
            if values.get(name, "").startswith(_LINK_SCHEMES):
                del values[name]
        return values
