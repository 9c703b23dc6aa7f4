import json

from lakehouse_cli.main import COMMANDS
from lakehouse_cli.project.settings import UtilitySettings
from tests.lakehouse_cli.fixtures import write_table
from tests.support.programs import BIN, PROJECT, run


def test_meltanos_definition_and_the_manual_name_every_setting_and_command():
    definition = json.loads((PROJECT / "plugins/utilities/lakehouse--lakehouse.lock").read_text())
    names = (setting["name"].partition(".")[0] for setting in definition["settings"])
    assert tuple(dict.fromkeys(names)) == UtilitySettings.__struct_fields__
    manual = (PROJECT / "docs/lakehouse-command.md").read_text(encoding="utf-8")
    assert [name for name in (*COMMANDS, *UtilitySettings.__struct_fields__) if f"`{name}" not in manual] == []


def test_it_runs_as_a_meltano_utility(project):
    project.utility["config"] = {"owners": {"dbo.items": "Buying"}}
    project.save()
    write_table(project.lakehouse, "dbo/items", {"id": [1]})
    result = run([BIN / "meltano", "invoke", "lakehouse", "status", "--json"], cwd=project.folder).ok()
    assert [(table["table"], table["owner"]) for table in json.loads(result.out)["tables"]] == [("dbo.items", "Buying")]
