"""A stand-in on loopback for the published APIs that refresh a SQL analytics endpoint and a semantic model."""

import json
import re
import uuid

from lakehouse_sandbox.server import Reply

WORKSPACE, ENDPOINT, MODEL, OTHER_MODEL = (str(uuid.UUID(digit * 32)) for digit in "1234")
_SYNC = f"/v1/workspaces/{WORKSPACE}/sqlEndpoints/{ENDPOINT}/refreshMetadata"
_REFRESHES = re.compile(rf"/v1.0/myorg/groups/([^/]+)/datasets/({MODEL}|{OTHER_MODEL})/refreshes")


def power_bi_error(message, status=400):
    return Reply({"error": {"code": "InvalidRequest", "message": message}}, status)


class FabricApi:
    """Both APIs at one origin, with Power BI as on shared capacity."""

    def __init__(self, entra):
        self.entra, self.url = entra, None
        #: What was started, in order: a list of tables for the endpoint, or a model's id.
        self.started, self.requests = [], []
        #: Replies to give to POSTs before the real ones.
        self.failures = []
        #: The polls for which work stays under way. With None, the endpoint answers 200 and not 202.
        self.sync_polls, self.model_polls = None, 1
        #: The host that `Location` names, as Fabric names a regional one.
        self.regional_url = None
        self.failing_tables, self.failing_models, self.operation_error = set(), set(), None
        self.history = {MODEL: [], OTHER_MODEL: []}
        self._operations, self._polls_left = {}, {}

    def settings(self, **more):
        urls = {"fabric_url": self.url, "power_bi_url": self.url}
        ids = {"workspace_id": WORKSPACE, "sql_endpoint_id": ENDPOINT, "semantic_model_ids": [MODEL]}
        return ids | urls | {"auth": self.entra.auth("secret")} | more

    def __call__(self, request):
        self.requests.append(request)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        is_power_bi = request.path.startswith("/v1.0/")
        audience = "https://analysis.windows.net/powerbi/api" if is_power_bi else "https://api.fabric.microsoft.com"
        if dict(zip(self.entra.tokens, self.entra.scopes, strict=False)).get(token) != f"{audience}/.default":
            return Reply({"errorCode": "InvalidToken", "message": "The token is not for this API."}, 401)
        if request.method == "POST" and self.failures:
            return self.failures.pop(0)
        if (request.method, request.path) == ("POST", _SYNC):
            return self._sync(json.loads(request.body))
        if found := re.fullmatch(r"/v1/operations/([^/]+)(/result)?", request.path):
            return self._operation(*found.groups())
        if found := _REFRESHES.fullmatch(request.path):
            return self._refresh(found[2], request) if request.method == "POST" else self._history(found[2])
        return Reply({"errorCode": "ItemNotFound", "message": "There is no such item."}, 404)

    def _sync(self, body):
        names = [f"{group['schema']}.{name}" for group in body["tables"] for name in group["tableNames"]]
        if not 0 < len(names) <= 25 or body["timeout"]["timeUnit"] != "Seconds":
            return Reply({"errorCode": "InvalidInput", "message": "At most 25 tables."}, 400)
        self.started.append(names)
        failure = {"status": "Failure", "error": {"errorCode": "DeltaTableNotFound", "message": "No\nlog."}}
        statuses = [{"tableName": name} | failure for name in sorted(self.failing_tables)]
        for at, name in enumerate(sorted(set(names) - self.failing_tables)):
            statuses.append({"tableName": name, "status": "NotRun" if at % 2 else "Success"})
        if self.sync_polls is None:
            return Reply({"value": statuses})
        self._operations[key := str(uuid.uuid4())], self._polls_left[key] = statuses, self.sync_polls
        location = f"{self.regional_url or self.url}/v1/operations/{key}"
        return Reply(b"", 202, {"Location": location, "x-ms-operation-id": key, "Retry-After": "1"})

    def _operation(self, key, result):
        if result:
            return Reply({"value": self._operations[key]}) if self._polls_left[key] < 0 else Reply({}, 400)
        if self._is_under_way(key):
            return Reply({"status": "Running", "percentComplete": 25})
        return Reply({"status": "Failed" if self.operation_error else "Succeeded", "error": self.operation_error})

    def begin_refresh(self, model):
        self.history[model].insert(0, {"requestId": (key := str(uuid.uuid4())), "status": "Unknown"})
        self._polls_left[key] = self.model_polls
        return key

    def _refresh(self, model, request):
        if json.loads(request.body).keys() != {"notifyOption"}:
            return power_bi_error("Shared capacity has no enhanced refresh.")
        if any(entry["status"] == "Unknown" for entry in self.history[model]):
            return power_bi_error("Another refresh is under way.")
        if len(self.history[model]) >= 8:
            return power_bi_error("Too many refreshes in 24 hours.")
        self.started.append(model)
        key = self.begin_refresh(model)
        location = f"{self.regional_url or self.url}{request.path}/{key}"
        return Reply(b"", 202, {"x-ms-request-id": key, "Location": location})

    def _history(self, model):
        for entry in self.history[model]:
            if entry["status"] == "Unknown" and not self._is_under_way(entry["requestId"]):
                reason = json.dumps({"errorCode": "ModelRefreshFailed_CredentialsNotSpecified"})
                failed = {"status": "Failed", "serviceExceptionJson": reason}
                entry |= failed if model in self.failing_models else {"status": "Completed"}
        return Reply({"value": self.history[model]})

    def _is_under_way(self, key):
        self._polls_left[key] -= 1
        return self._polls_left[key] >= 0
