"""`materializer check`."""

from materializer.cli.configuration import load_settings
from materializer.cli.options import Config, DraftName, DraftSource, Json, Paths
from materializer.cli.output import counted, say, show_json, show_table, styled
from materializer.cli.view_files import read_files, refuse, refuse_cycles, refuse_rivals
from materializer.deploy.offline import explain_offline
from materializer.deploy.ties import offline_refusals
from materializer.errors import ViewError
from storage.server.driver import Document


def check(
    paths: Paths,
    name: DraftName = None,
    source: DraftSource = None,
    json: Json = False,
    config: Config = None,
) -> None:
    """Validate and plan the views in files and folders, with no server.

    What depends on the server, such as the arguments of an operator, is left to `apply --dry-run`.
    """
    partition_field = load_settings(config).partition_field
    files = read_files(paths, name, source)
    explanations, faults = [], []
    for file in files:
        try:
            explanations.append(explain_offline(file.definition, partition_field))
        except ViewError as error:
            faults.append(f"{file.where}: {error}")
    refuse(faults)
    refuse_rivals(files, [])
    refuse_cycles(files, explanations)
    refuse(offline_refusals(files, partition_field))
    reports: list[Document] = [
        {
            "name": each.name,
            "strategy": each.strategy,
            "reason": each.reason,
            "file": file.where,
            "notes": [*file.notes, *each.advice],
            "plan": each.plan,
        }
        for file, each in zip(files, explanations, strict=True)
    ]
    if json:
        show_json(reports)
        return
    show_table(
        ("VIEW", "STRATEGY", "FILE"), [(each["name"], each["strategy"], each["file"]) for each in reports]
    )
    for each in reports:
        reruns = [f"Each change costs a rerun: {each['reason']}."] if each["strategy"] == "rerun" else []
        for note in (*reruns, *each["notes"]):
            say(styled(f"{each['name']}: ", "yellow"), note)
    say(f"Checked {counted(len(files), 'view')}.")
