"""What taps and the target share: it replaces singer-sdk's handling of settings, errors and signals."""

import gc
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import IO, Any, Generic

import click
from singer_sdk import Stream
from singer_sdk.plugin_base import PluginBase, _ConfigInput

from lakehouse_kit.config.private_files import protect_meltano_config, remove_abandoned_folders
from lakehouse_kit.config.settings import CommonSettings, S, parse_settings, settings_schema
from lakehouse_kit.runtime.command import one_line_errors, read_json_object
from lakehouse_kit.runtime.logs import filter_logs


class Plugin(PluginBase, Generic[S]):
    """Gives an SDK tap or target typed settings, redacted logs and one-line errors."""

    settings_class: type[CommonSettings] = CommonSettings
    settings: S

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.config_jsonschema = settings_schema(cls.settings_class)

    @classmethod
    def read_settings(cls, config: Mapping[str, Any]) -> CommonSettings:
        return parse_settings(cls.settings_class, config)

    def load_config(self, config: dict[str, Any], *, raise_errors: bool) -> dict[str, Any]:
        """Set `settings`, and return what the SDK's `config` is to hold."""
        self.settings = self.read_settings(config)  # type: ignore[assignment]
        return config

    def on_signal(self, signum: int) -> None:
        """Called on SIGTERM and Ctrl-C, in place of the SDK's handler, which exits with 0."""
        raise NotImplementedError

    def replace_streams(self, streams: Iterable[Stream]) -> None:
        """For taps: these streams in place of the ones that `discover_streams` would give."""
        self._streams: dict[str, Stream] | None = {stream.name: stream for stream in streams}

    def replace_state_writer(self, writer: Any) -> None:
        """For taps: what the SDK's streams give their state to."""
        self._state_writer = writer

    def setup_mapper(self) -> None:
        """Stream maps are built per stream, by `lakehouse_kit.fields.stream_maps`."""

    @classmethod
    def append_builtin_config(cls, config_jsonschema: dict[str, Any]) -> None:
        """`settings_class` already lists every setting that works."""

    @classmethod
    def invoke(
        cls,
        *,
        about: bool = False,
        about_format: str | None = None,
        config: _ConfigInput | None = None,
        **files: IO[str] | None,
    ) -> None:
        if about:
            cls.print_about(about_format)
            return
        config = config or _ConfigInput()
        cls.start({"config": config.config, "parse_env_config": config.parse_env}, **files)

    @classmethod
    def start(cls, arguments: dict[str, Any], **files: IO[str] | None) -> None:
        """Make the plugin from `arguments` and run it on the files that the command line names."""
        raise NotImplementedError

    @classmethod
    def cb_config(cls, ctx: click.Context, param: click.Option, value: tuple[str, ...]) -> _ConfigInput:
        remove_abandoned_folders()  # which hold the secrets of killed runs
        config: dict[str, Any] = {}
        for path in value:
            if path != "ENV":
                protect_meltano_config(path)
                config |= read_json_object(path)
        return _ConfigInput(config, parse_env="ENV" in value)

    @classmethod
    def get_singer_command(cls) -> click.Command:
        filter_logs()
        gc.freeze()  # what the imports made lives to the end, so looking for garbage in it is lost time
        command = super().get_singer_command()
        command.main = one_line_errors(cls.logger)(command.main)  # type: ignore[method-assign]
        return command

    def _validate_config(self, *, raise_errors: bool = True) -> list[str]:
        # The SDK's own check quotes the values that it rejects, secrets included.
        self._config = self.load_config(dict(self._config), raise_errors=raise_errors)
        return []

    def _handle_termination(self, signum: int, frame: FrameType | None) -> None:
        self.on_signal(signum)
