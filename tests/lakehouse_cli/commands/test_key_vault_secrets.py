"""The command redacts the plugins' secrets from Key Vault, and reads its own only when it needs them."""

import pytest

from lakehouse_cli.project.settings import UtilitySettings
from lakehouse_kit import ConnectorError
from tests.lakehouse_cli.fixtures import write_table
from tests.support.key_vault import vault as vault


@pytest.fixture
def leaky(project, vault):
    """A tap that dies with its secret on stderr, past its own redaction, as a native library would."""
    script = project.folder / "tap-rest-paginated"
    script.write_text("#!/bin/sh\necho 'CRITICAL login as hunter2 refused' >&2\nexit 1\n")
    script.chmod(0o755)
    project.add_api("items", "http://127.0.0.1:1", auth={"type": "bearer", "token": vault.add("key", "hunter2")})
    project.extractors[0]["executable"] = str(script)
    project.save()
    return project


def test_run_redacts_them(leaky):
    result = leaky.run("run", "items")
    shown = result.text + result.log + leaky.lakehouse.last_audit("error")
    assert result.code == 1 and "login as *** refused" in shown and "hunter2" not in shown


@pytest.mark.parametrize("arguments", [["doctor", "tap-items"], ["preview", "tap-items"]])
def test_a_read_outside_meltano_redacts_them(leaky, arguments):
    result = leaky.call(*arguments)
    assert "login as *** refused" in result.text + result.log and "hunter2" not in result.text + result.log


def test_doctor_says_that_another_projects_tap_cannot_read_a_reference(project, vault):
    config = {"password": vault.add("key", "hunter2")}
    project.extractors.append({"name": "tap-x", "namespace": "tap_x", "executable": "true", "config": config})
    project.save()
    result = project.call("doctor", "tap-x")
    assert result.code == 1 and "would send a keyvault:// reference as text" in result.text


def test_status_needs_no_secret_of_the_utility_or_of_stream_maps(project, vault):
    reference = vault.reference("missing")
    project.utility["config"] = {"token": reference, "alerts": f"json://127.0.0.1 {reference}"}
    project.utility["config"] |= {"owner_alerts": {"Sales": reference}}
    project.utility["config"] |= {"refresh": {"workspace_id": "x", "auth": {"type": "bearer", "token": reference}}}
    project.loader["config"]["stream_map_config"] = {"salt": reference}
    project.save()
    write_table(project.lakehouse, "items", {"id": [1]})
    assert list(project.status()) == ["items"] and vault.reads == []


def test_a_setting_of_the_utility_that_is_not_secret_takes_no_reference():
    with pytest.raises(ConnectorError, match=r"'owners\.items' has a Key Vault reference"):
        UtilitySettings.parse({"owners": {"items": "keyvault://shop/owner"}})
