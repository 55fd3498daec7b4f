import os
import subprocess
import sys

import pytest

from tests import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "args"), [("cp1252", "--help"), ("cp437", "sweep --help"), ("ascii", "agents")])
def test_output_to_pipe_with_legacy_encoding_is_utf8(encoding, args):
    command = [sys.executable, "-c", "from cli.main import main; main()", *args.split()]
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    assert "λ" in subprocess.check_output(command, cwd=ROOT, env=environment, encoding="utf-8")
