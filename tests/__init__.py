from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
STORED = ROOT / "tests" / "stored"  # a sample of each released version of each stored format
