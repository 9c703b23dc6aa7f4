"""The settings of every database tap. They have meltanolabs-tap-postgres's names wherever the meaning is the same."""

from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from lakehouse_kit.cloud.entra import EntraAuth
from lakehouse_kit.config.durations import parse_duration
from lakehouse_kit.config.settings import Positive, Secret, ShardSettings, rejoin_streams

Method = Literal["FULL_TABLE", "INCREMENTAL", "LOG_BASED"]
SslMode = Literal["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]
Text = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]
Port = Annotated[int, Meta(ge=1, le=65535)]


class SshTunnel(msgspec.Struct, frozen=True, kw_only=True):
    enable: Annotated[bool, Meta(description="Connect through the SSH server")] = True
    host: Annotated[Text | None, Meta(description="The SSH server")] = None
    port: Annotated[Port, Meta(description="The SSH port")] = 22
    username: Annotated[Text | None, Meta(description="The SSH user")] = None
    private_key: Annotated[Secret | None, Meta(description="The SSH key, as text or a path")] = None
    private_key_password: Annotated[Secret | None, Meta(description="The key's passphrase")] = None
    host_key: Annotated[Text | None, Meta(description="The server's public key; else ~/.ssh/known_hosts")] = None

    def __post_init__(self) -> None:
        if self.enable and not (self.host and self.username and self.private_key):
            raise ValueError("it needs host, username and private_key")


class StreamSettings(msgspec.Struct, frozen=True, kw_only=True):
    query: Text | None = None
    where: Text | None = None
    primary_keys: list[Text] | None = None
    replication_method: Method | None = None
    replication_key: Text | None = None
    lookback: Annotated[int, Meta(ge=0)] | None = None
    max_record_count: Positive | None = None
    resync_every: str | None = None

    def __post_init__(self) -> None:
        if self.resync_every is not None:
            parse_duration(self.resync_every)


class StreamOptions(msgspec.Struct, frozen=True, kw_only=True):
    custom_where_clauses: list[Text] = []


class DatabaseSettings(ShardSettings, frozen=True, kw_only=True):
    sqlalchemy_url: Annotated[Secret | None, Meta(description="The whole connection, as a URL")] = None
    host: Annotated[Text | None, Meta(description="The server")] = None
    port: Annotated[Port | None, Meta(description="The server's port")] = None
    user: Annotated[Text | None, Meta(description="The role. It needs only to read")] = None
    password: Annotated[Secret | None, Meta(description="The role's password")] = None
    database: Annotated[Text | None, Meta(description="The database")] = None
    auth: Annotated[EntraAuth | None, Meta(description="Sign in with Entra ID, not a password")] = None
    filter_schemas: Annotated[list[Text], Meta(description="The schemas to discover; all if unset")] = []
    streams: Annotated[dict[str, StreamSettings], Meta(description="Filters, keys and queries, by stream")] = {}
    stream_options: Annotated[dict[str, StreamOptions], Meta(description="Filters in meltanolabs' form")] = {}
    default_replication_method: Annotated[
        Method, Meta(description="For streams that name none. tap-sql has no LOG_BASED")
    ] = "FULL_TABLE"
    max_record_count: Annotated[Positive | None, Meta(description="Caps the rows of each stream")] = None
    allow_row_security: Annotated[bool, Meta(description="Load the rows that a policy lets the role see")] = False
    source_timezone: Annotated[Text, Meta(description="The zone of timestamps that have none")] = "UTC"
    connect_timeout_seconds: Annotated[Positive, Meta(description="How long to wait for the server")] = 15
    lock_timeout_seconds: Annotated[Positive, Meta(description="How long to wait for a locked table")] = 300
    ssl_enable: Annotated[bool, Meta(description="Makes verify-full the default ssl_mode")] = False
    ssl_mode: Annotated[
        SslMode | None, Meta(description="If unset: verify-full with a CA, auth or SQL Server, else prefer")
    ] = None
    ssl_certificate_authority: Annotated[Text | None, Meta(description="The CA, as PEM or a path")] = None
    ssl_client_certificate: Annotated[Text | None, Meta(description="The client certificate, as PEM or a path")] = None
    ssl_client_private_key: Annotated[Secret | None, Meta(description="The client key, as PEM or a path")] = None
    ssh_tunnel: SshTunnel | None = None

    def __post_init__(self) -> None:
        try:
            ZoneInfo(self.source_timezone)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"source_timezone {self.source_timezone!r} is no zone such as Europe/Oslo") from None

    def for_ad_hoc_read(self) -> Self:
        """Read every stream as a snapshot, which needs no bookmark and makes no replication slot."""
        streams = {
            name: replace(stream, replication_method=None, replication_key=None, lookback=None)
            for name, stream in self.streams.items()
        }
        return replace(self, streams=streams, default_replication_method="FULL_TABLE")

    @property
    def named_streams(self) -> list[str]:
        return [*self.streams, *self.stream_options]

    @property
    def tunnel(self) -> SshTunnel | None:
        return self.ssh_tunnel if self.ssh_tunnel and self.ssh_tunnel.enable else None

    def where(self, stream: str) -> list[str]:
        own, options = self.streams.get(stream, StreamSettings()), self.stream_options.get(stream, StreamOptions())
        return [*filter(None, [own.where]), *options.custom_where_clauses]

    @classmethod
    def prepare(cls, config: dict[str, Any]) -> dict[str, Any]:
        # An empty variable is how a shell unsets a password.
        given = {name: value for name, value in super().prepare(config).items() if value != ""}
        return given | {name: rejoin_streams(config.get(name)) for name in ("streams", "stream_options")}
