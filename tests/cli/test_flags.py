import pytest

from cli.views.flags import rewrite_as_flags


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("replace it with `force=True`", "replace it with --force"),
        ("leave `split=` out, or give `split=0.5`", "leave --split out, or give --split 0.5"),
        ('add `protocol="daily"` to `carry_over=True`', "add --protocol daily to --carry-over"),
        ('name one with `columns={"price": NAME}`', "name one with --column price=NAME"),
        ('drop them with `columns={"time": ""}`', "drop them with --column time="),
        ("name a mirror with `mirror=URL`", "name a mirror with --from URL"),
        ("run `rtb data remove june`", "run `rtb data remove june`"),
    ],
)
def test_rewrite_as_flags_converts_python_arguments(message, expected):
    assert rewrite_as_flags(message) == expected
