"""Deletes Azure blobs one request at a time. The object store client has only batch deletes, which OneLake refuses."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from azure.core.exceptions import ResourceNotFoundError
from azure.storage.blob import ContainerClient

from lakehouse_kit import ConnectorError, ObjectStore
from lakehouse_kit.cloud.entra import ManagedIdentity


def delete_each(store: ObjectStore, paths: Sequence[str]) -> None:
    parts = urlsplit(store.uri)
    given = {name.removeprefix("azure_storage_").removeprefix("azure_"): value for name, value in store.options.items()}
    if isinstance(store.sign_in, ManagedIdentity) and "msi_endpoint" in given and not store.serves_tokens:
        # azure-identity would ask the cloud's own address instead.
        raise ConnectorError("Files cannot be deleted with azure_msi_endpoint.", "Set IDENTITY_ENDPOINT in its place.")
    host = parts.hostname if parts.username else f"{given.get('account_name')}.blob.core.windows.net"
    account = given.get("account_name") or str(host).partition(".")[0]
    endpoint = given.get("endpoint") or f"https://{str(host).replace('.dfs.', '.blob.')}"
    if given.get("use_emulator"):
        endpoint = f"{os.environ.get('AZURITE_BLOB_STORAGE_URL', 'http://127.0.0.1:10000').rstrip('/')}/{account}"
    proxies: Any = {"proxies": dict.fromkeys(("http", "https"), given["proxy_url"])} if "proxy_url" in given else {}
    folder, container = unquote(parts.path).strip("/"), parts.username or parts.netloc
    key = {"account_name": account, "account_key": given["account_key"]} if "account_key" in given else None
    logging.getLogger("azure").setLevel(logging.WARNING)  # it would log each request
    client = ContainerClient(endpoint, container, key or given.get("sas_key"), **proxies)

    def sign(request: Any) -> None:
        """Add the Entra ID token. The client's own way to do so refuses an endpoint under `allow_http`."""
        if store.tokens:
            request.http_request.headers["Authorization"] = f"Bearer {store.tokens.get_token().token}"

    def delete(path: str) -> None:
        with suppress(ResourceNotFoundError):
            client.delete_blob(f"{folder}/{path}".lstrip("/"), raw_request_hook=sign)

    with client, ThreadPoolExecutor(8) as pool:
        list(pool.map(delete, paths))
