"""Deletes Azure blobs one request at a time. The object store client has only batch deletes, which OneLake refuses."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from azure import identity
from azure.core.exceptions import ResourceNotFoundError
from azure.storage.blob import ContainerClient

from lakehouse_kit import ConnectorError

_SCOPE = "https://storage.azure.com/.default"


def delete_each(uri: str, options: Mapping[str, str], paths: Sequence[str]) -> None:
    """`options` are the store's, as `lakehouse_kit.cloud.object_store` spells them."""
    parts = urlsplit(uri)
    given = {name.removeprefix("azure_storage_").removeprefix("azure_"): value for name, value in options.items()}
    host = parts.hostname if parts.username else f"{given.get('account_name')}.blob.core.windows.net"
    account = given.get("account_name") or str(host).partition(".")[0]
    endpoint = given.get("endpoint") or f"https://{str(host).replace('.dfs.', '.blob.')}"
    if given.get("use_emulator"):
        endpoint = f"{os.environ.get('AZURITE_BLOB_STORAGE_URL', 'http://127.0.0.1:10000').rstrip('/')}/{account}"
    proxies: Any = {"proxies": dict.fromkeys(("http", "https"), given["proxy_url"])} if "proxy_url" in given else {}
    folder, container = unquote(parts.path).strip("/"), parts.username or parts.netloc
    key = (
        {"account_name": account, "account_key": given["account_key"]}
        if "account_key" in given
        else given.get("sas_key")
    )
    hook = None if key else _signing(given)
    logging.getLogger("azure").setLevel(logging.WARNING)  # it would log each request
    client = ContainerClient(endpoint, container, key, **proxies)

    def delete(path: str) -> None:
        with suppress(ResourceNotFoundError):
            client.delete_blob(f"{folder}/{path}".lstrip("/"), raw_request_hook=hook)

    with client, ThreadPoolExecutor(8) as pool:
        list(pool.map(delete, paths[:1]))  # alone, so that one sign-in serves all
        list(pool.map(delete, paths[1:]))


def _signing(given: Mapping[str, str]) -> Callable[[Any], None]:
    """Adds the Entra ID token to a request. The client's own way refuses an endpoint under `allow_http`."""
    provider = None if "token" in given else identity.get_bearer_token_provider(_credential(given), _SCOPE)

    def sign(request: Any) -> None:
        request.http_request.headers["Authorization"] = f"Bearer {provider() if provider else given['token']}"

    return sign


def _credential(given: Mapping[str, str]) -> Any:
    tenant, client, authority = given.get("tenant_id", ""), given.get("client_id"), given.get("authority_host")
    if "use_azure_cli" in given:
        return identity.AzureCliCredential()
    if "client_secret" in given:
        return identity.ClientSecretCredential(tenant, client or "", given["client_secret"], authority=authority)
    if file := given.get("federated_token_file"):
        return identity.WorkloadIdentityCredential(
            tenant_id=tenant, client_id=client, token_file_path=file, authority=authority
        )
    if "msi_endpoint" in given:  # the library would ask the cloud's own address instead
        raise ConnectorError("Files cannot be deleted with azure_msi_endpoint.", "Set IDENTITY_ENDPOINT in its place.")
    chosen = {"object_id": given.get("object_id"), "resource_id": given.get("msi_resource_id")}
    return identity.ManagedIdentityCredential(
        client_id=client, identity_config={name: value for name, value in chosen.items() if value}
    )
