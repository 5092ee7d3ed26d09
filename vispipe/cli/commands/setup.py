"""`vispipe doctor` and `vispipe schema`."""

import json

import typer

from vispipe.cli import terminal
from vispipe.cli.options.common import Json

_STYLES = {"ok": "", "note": "yellow", "problem": "red"}


def doctor(as_json: Json = False) -> None:
    """Check the installation, compare the GPU with the CPU, and say how to mend what is wrong.

    Exits with 0 if it is healthy, as a machine with no GPU is, and 1 if there is a problem.
    """
    from vispipe.tools.doctor.examine import examine

    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            line = terminal.plain(f"{finding.status:8} {finding.name:10} {finding.detail}")
            terminal.stdout.print(line, style=_STYLES[finding.status], soft_wrap=True)
            if finding.fix:
                print(terminal.plain(f"{'':8} {'to mend:':10} {finding.fix}"), flush=True)
    problems = sum(finding.status == "problem" for finding in findings)
    if as_json:
        print(json.dumps({"healthy": not problems, "checks": [f._asdict() for f in findings]}))
    else:
        print(f"\n{problems} problem(s) found." if problems else "\nNo problems found.")
    raise typer.Exit(1 if problems else 0)


def schema() -> None:
    """Print the JSON Schema of configs, for completion in editors."""
    from vispipe.config import json_schema

    print(json_schema.text(), end="")
