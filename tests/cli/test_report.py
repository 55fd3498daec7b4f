import base64
import html
import io
import json
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest

MARKUP_FILE_NAME = "<script>document.title='run'<$x$>.txt"
AGENT_SOURCE = "from bidders import Lin\nclass A(Lin):\n    name = '=1+1'\n"
# The report allows no script, so a wrapper page inspects its DOM through an iframe.
PROBE = """<iframe src="report.html" width="1200" height="900" onload="
  const page = this.contentDocument;
  document.body.textContent = JSON.stringify({
    scripts: page.scripts.length, images: [...page.images].map(image => image.naturalWidth > 100),
    requests: this.contentWindow.performance.getEntriesByType('resource').length, text: page.body.innerText})
"></iframe>"""


@pytest.fixture
def report(rtb, log_file, tmp_path):
    (tmp_path / "a.py").write_text(AGENT_SOURCE)
    data = "--log", log_file.rename(tmp_path / MARKUP_FILE_NAME), "--budget", "1/32,1/8", "--seeds", 2, "--jobs", 1
    rtb("compare", *data, "--agent", f"lin,dqn,{tmp_path}/a.py:A", "--set", "updates=20", "--out", tmp_path / "s")
    return tmp_path / "s" / "report.html"


@pytest.mark.slow
def test_report_escapes_names_in_html_and_csv(report):
    page = report.read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    embedded_csv = base64.b64decode(re.search('data:text/csv;base64,([^"]*)', page)[1])
    for source in (io.BytesIO(embedded_csv), report.with_name("runs.csv")):
        assert set(pd.read_csv(source)["agent"]) == {"lin", "dqn", "'=1+1"}


@pytest.mark.slow
def test_report_in_browser_renders_without_scripts_or_requests(report, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    report.with_name("probe.html").write_text(PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium has no sandbox for root
        flags += " --no-sandbox"
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}/profile", report.with_name("probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    observed = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (observed["scripts"], observed["images"], observed["requests"]) == (0, [True] * 3, 0)
    assert MARKUP_FILE_NAME in observed["text"]
    assert "=1+1" in observed["text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["replay --campaign 2997 --agent rlb --protocol rlb --json", "ads --scenario normal --runs 3 --agent ucb"],
)
def test_report_of_simulated_data_is_labeled_in_title_and_figure(rtb, tmp_path, command):
    rtb(*command.split(), "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "SIMULATED" in re.search("<title>.*</title>", page)[0]
    assert b"SIMULATED" in base64.b64decode(re.search(r'src="data:image/svg\+xml;base64,([^"]*)', page)[1])
