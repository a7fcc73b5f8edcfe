"""The `keepwhile` command, without the cost of a process."""

import json
import os
import shlex

from click.testing import CliRunner

from keepwhile.cli.main import app


class Cli:
    """Runs commands in this process. Arguments follow a string of plain words."""

    def __init__(self, broker, vhost="/"):
        self.environ = dict.fromkeys(name for name in os.environ if name.startswith("KEEPWHILE_"))
        self.environ |= {"KEEPWHILE_URL": broker.http_url, "KEEPWHILE_VIRTUAL_HOST": vhost}

    def run(self, words, *more, status=0, stdin=None):
        arguments = [*shlex.split(words), *more]
        result = CliRunner().invoke(
            app, arguments, stdin, self.environ, catch_exceptions=False, color=True
        )
        assert result.exit_code == status, result.output
        return result

    def __call__(self, *arguments, **more):
        return self.run(*arguments, **more).stdout

    def json(self, *arguments, **more):
        return json.loads(self(*arguments, "--json", **more))

    def fails(self, status, *arguments, **more):
        return self.run(*arguments, status=status, **more).stderr
