"""Reads and writes the files under an address: a local folder, or one in OneLake, ADLS or S3."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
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
_SCOPE = "https://storage.azure.com/.default"
_ADDRESS_OPTIONS = ("account_name", "storage_endpoint", "use_emulator", "use_fabric_endpoint")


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
        #: For the Delta library.
        self.options: dict[str, str] = {}
        if parts is None or self.is_local:
            self.uri = str(Path(url2pathname(parts.netloc + parts.path) if parts else uri).expanduser().resolve())
            return
        if parts.scheme not in CLOUDS or parts.query or parts.password:
            raise ConnectorError(
                f"An address that starts with {parts.scheme}:// or holds credentials cannot be used.",
                f"Give a folder, or an abfss://, az:// or s3:// address, with credentials in {setting}.",
            )
        checked = CLOUDS[parts.scheme].check(options, setting)
        self.sign_in = checked.sign_in
        if self.sign_in:
            self.tokens = _token_cache(self.sign_in, setting, checked.client.get("proxy_url"))
            if not _clients_support(self.sign_in):
                checked = _with_our_tokens(checked, self.tokens)
        self.uri = uri.rstrip("/")
        self.options = checked.store | checked.client | {"max_retries": str(_RETRIES)}
        retries = {"max_retries": _RETRIES, "retry_timeout": timedelta(minutes=3)}
        from_url = import_extra("obstore.store", "An object store").from_url
        self.files = from_url(self.uri, config=checked.store, client_options=checked.client, retry_config=retries)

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


@functools.cache
def _token_cache(sign_in: entra.EntraSignIn, setting: str, proxy: str | None) -> TokenCache:
    """Stores with the same sign-in share their tokens, such as the store of each BATCH file."""
    return TokenCache(sign_in, _SCOPE, setting=setting, proxy=proxy)


def _clients_support(sign_in: entra.EntraSignIn) -> bool:
    """Whether obstore and the Delta library can sign in this way themselves, with no need for azure-identity."""
    has_certificate = isinstance(sign_in, entra.ServicePrincipal) and sign_in.certificate_path
    return not (has_certificate or isinstance(sign_in, entra.DefaultChain))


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
    # Each of these keeps one of the clients from preferring credentials that it finds in the environment.
    store |= {"azure_credential_type": "managed_identity", "azure_use_azure_cli": "false"}
    direct = ",".join(filter(None, (options.client.get("proxy_excludes"), "127.0.0.1")))
    return replace(options, store=store, client=options.client | {"proxy_excludes": direct})
