"""`node doctor`."""

import json
from dataclasses import asdict

import typer

from node.app.checks.findings import Finding, Level
from node.cli import options
from node.cli.display import show_wrapped
from node.cli.node_options import takes_settings
from node.system.redaction import redact, redact_json
from node.system.settings import NodeSettings, RoleName
from protocol.base.errors import OperatorError


@takes_settings(default_role=RoleName.MINER)
def command(settings: NodeSettings, as_json: options.JsonOption = False) -> None:
    """Check a set-up, before you pay to register. Takes the options of `node run`."""
    from node.system.logs import set_up_logging
    from node.system.signals import run_until_stopped
    from node.tools.doctor import Examination

    def show(finding: Finding) -> None:
        if not as_json:
            level = (
                finding.level if finding.level in (Level.OK, Level.SKIP) else finding.level.upper()
            )
            show_wrapped(redact(finding.text), f"{level:<5} {finding.check:<13} ")

    set_up_logging("error")
    findings = run_until_stopped(Examination(settings, show).run())
    if as_json:
        found = redact_json([asdict(each) for each in findings])
        typer.echo(json.dumps({"version": 1, "findings": found}))
    if failed := [each.check for each in findings if each.level is Level.FAIL]:
        raise OperatorError(f"these checks failed: {', '.join(failed)}; each names its cure above")
