"""Reads and writes the files under an address: a local folder, or one in OneLake, ADLS or S3."""

import functools
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass, url2pathname

from lakehouse_kit.cloud import entra
from lakehouse_kit.cloud.extras import import_extra
from lakehouse_kit.cloud.storage_options import CLOUDS, Options
from lakehouse_kit.cloud.token_cache import TokenCache
from lakehouse_kit.errors import ConnectorError

if TYPE_CHECKING:
    import obstore.store

_RETRIES = 5
_ADDRESS_OPTIONS = ("account_name", "storage_endpoint", "use_emulator", "use_fabric_endpoint")
_KEY_VARIABLES = {"AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY"}

# Stores with the same sign-in share their tokens, such as the store of each BATCH file.
_token_cache = functools.cache(TokenCache)


class StoredFile(NamedTuple):
    """Its size is known before it is read, so that a caller can refuse one that is too large."""

    size: int
    read: Callable[[], bytes]


class ObjectStore:
    """One folder, with paths relative to it. Errors name `setting` as the place of the `options`."""

    def __init__(self, uri: str, options: Mapping[str, object], setting: str = "storage_options") -> None:
        uri = uri.strip()
        parts = urlsplit(uri) if "://" in uri else None
        self.is_local = parts is None or parts.scheme == "file"
        #: Both are set if the store signs in with Entra ID. The cache requests no token until it is asked for one.
        self.sign_in: entra.EntraSignIn | None = None
        self.tokens: TokenCache | None = None
        #: Whether the clients get those tokens from our own endpoint.
        self.serves_tokens = False
        self._options: dict[str, str] = {}
        if parts is None or self.is_local:
            self.uri = str(Path(url2pathname(parts.netloc + parts.path) if parts else uri).expanduser().resolve())
            return
        if parts.scheme not in CLOUDS or parts.query or parts.password:
            raise ConnectorError(
                f"An address that starts with {parts.scheme}:// or holds credentials cannot be used.",
                f"Give a folder, or an abfss://, az:// or s3:// address, with credentials in {setting}.",
            )
        checked = CLOUDS[parts.scheme].check(options, setting)
        if checked.sign_in:
            self.sign_in = checked.sign_in
            self.tokens = _token_cache(
                self.sign_in, entra.STORAGE_SCOPE, setting=setting, proxy=checked.client.get("proxy_url")
            )
            self.serves_tokens = _needs_our_tokens(checked)
            if self.serves_tokens:
                checked = _with_our_tokens(checked, self.tokens)
        # Both clients would prefer credentials in the environment. obstore does not once it has the first of these
        # options, nor does the Delta library once it has the second, with any value.
        config = checked.store
        if checked.credential_type:
            config = {"azure_credential_type": checked.credential_type, "azure_use_azure_cli": "false"} | config
        self.uri = uri.rstrip("/")
        self._options = config | checked.client | {"max_retries": str(_RETRIES)}
        retries = {"max_retries": _RETRIES, "retry_timeout": timedelta(minutes=3)}
        from_url = import_extra("obstore.store", "An object store").from_url
        self.files = from_url(self.uri, config=config, client_options=checked.client, retry_config=retries)

    @property
    def options(self) -> dict[str, str]:
        """The options for the Delta library. None of them keeps it from preferring an account key in a variable."""
        if self._options.get("azure_credential_type") not in (None, "access_key", "bearer_token"):
            for variable in _KEY_VARIABLES & os.environ.keys():
                raise ConnectorError(
                    f"The Delta library would sign in with the variable {variable}, and not in the way that you chose.",
                    "Unset the variable for this program.",
                )
        return self._options

    @functools.cached_property
    def files(self) -> "obstore.store.ObjectStore":
        """obstore's client. That of a local folder is made on first use."""
        from obstore.store import LocalStore

        return LocalStore(self.uri)

    def address(self, path: str) -> str:
        return f"{self.uri}/{path}"

    def folders(self, path: str) -> list[str]:
        if self.is_local:
            folder = Path(self.uri, path)
            return sorted(inner.name for inner in folder.iterdir() if inner.is_dir()) if folder.is_dir() else []
        return [name.rpartition("/")[2] for name in self.files.list_with_delimiter(path)["common_prefixes"]]

    def open(self, path: str) -> StoredFile | None:
        try:
            if self.is_local:
                return StoredFile((file := Path(self.uri, path)).stat().st_size, file.read_bytes)
            response = self.files.get(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return StoredFile(response.meta["size"], lambda: bytes(response.bytes()))

    def put(self, path: str, content: bytes) -> None:
        """Write a file, which appears whole or not at all."""
        if not self.is_local:
            self.files.put(path, content)
            return
        draft = Path(self.uri, f"{path}.part")
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(Path(self.uri, path))


def _needs_our_tokens(options: Options) -> bool:
    """Whether only azure-identity can sign in this way, and obstore and the Delta library cannot."""
    if options.sign_in == entra.ManagedIdentity() and "azure_msi_endpoint" not in options.store:
        return "AZURE_CLIENT_SECRET" in os.environ  # obstore would take that principal's id for the identity's
    return options.credential_type is None


def _with_our_tokens(options: Options, tokens: TokenCache) -> Options:
    """Replace the sign-in options with those that send both clients to our token endpoint, and through no proxy."""
    from lakehouse_kit.cloud.token_endpoint import serve_tokens

    uses_proxy = getproxies().keys() & {"http", "all"} and not proxy_bypass("127.0.0.1")
    if uses_proxy and "proxy_url" not in options.client:
        raise ConnectorError(
            "This sign-in passes tokens over loopback, which is proxied.", "Add 127.0.0.1 to NO_PROXY."
        )
    store = {name: value for name, value in options.store.items() if name.endswith(_ADDRESS_OPTIONS)}
    store["azure_msi_endpoint"] = serve_tokens(tokens)
    direct = ",".join(filter(None, (options.client.get("proxy_excludes"), "127.0.0.1")))
    return Options(store, options.client | {"proxy_excludes": direct}, "managed_identity", options.sign_in)
