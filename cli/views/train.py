"""The learning curve of `rtb train`."""

from cli.views import export
from cli.views.text import format_percent, print_lines, print_table
from learners.rl.policy import Policy, select_checkpoint

ROW_STEP = 4  # the table shows every fourth point of the curve, to stay short


def print_curve(policy: Policy, data_name: str) -> None:
    """Print a subset of the learning curve of `policy` on `data_name`, including the saved checkpoint."""
    share_by_updates = dict(policy.curve)
    untrained, *trained = share_by_updates
    saved = policy.curve[select_checkpoint(policy.curve)][0]
    shown = {untrained, trained[0], saved, *list(share_by_updates)[::ROW_STEP]}
    rows = [
        [f"{updates:,}", format_percent(share_by_updates[updates]), "saved" if updates == saved else ""]
        for updates in sorted(shown)
    ]
    test_data = "simulated days" if policy.params["actions"] == "market" else "held-out rows"
    headers = ["updates", f"share of the optimum on {test_data}", ""]
    print_table(_format_title(policy, data_name), headers, rows, text_column_count=0)
    if not beats_untrained(policy):
        start = "following the pacing plan" if policy.params["actions"] == "plan" else "holding λ₀"
        print_lines("", f"The policy is no better than {start}, which is the row of 0 updates.")


def beats_untrained(policy: Policy) -> bool:
    """Return whether any checkpoint of `policy` scored above the untrained one."""
    return select_checkpoint(policy.curve) > 0


def write_curve(policy: Policy, data_name: str, path: str) -> None:
    """Write the learning curve of `policy` on `data_name` to `path`, as a figure or a table by its suffix."""
    if export.has_suffix(path, export.IMAGE_SUFFIXES):
        from rtbcore.figures.common import plot_learning_curves

        export.write_figure(plot_learning_curves({policy.agent: policy.curve}, _format_title(policy, data_name)), path)
    else:
        import pandas as pd

        frame = pd.DataFrame(policy.curve, columns=["updates", "share_of_optimum"])
        export.write_table(frame.assign(agent=policy.agent, trained_on=data_name), path)


def _format_title(policy: Policy, data_name: str) -> str:
    return f"Learning curve of {policy.agent} on {data_name}"
